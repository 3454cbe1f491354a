#include "runtime/mapping.h"

namespace lockstep::gpu {

Mapping::Mapping(std::shared_ptr<Stream> stream, size_t capacity)
    : stream_(std::move(stream)),
      capacity_(round_up(greater<size_t>(capacity, 1), stream_->driver().properties().page_bytes)),
      start_(stream_->driver().reserve(capacity_)) {}

Mapping::~Mapping() {
  decommit();
  if (ends_.size() == 1) stream_->driver().unreserve(start_, capacity_);
}

std::unique_ptr<Mapping> Mapping::allocate(std::shared_ptr<Stream> stream, size_t bytes) {
  auto mapping = std::make_unique<Mapping>(std::move(stream), bytes);
  mapping->grow_to(bytes);
  return mapping;
}

void Mapping::grow_to(size_t bytes) {
  if (bytes <= ends_.back()) return;
  if (bytes > capacity_) throw EngineError("a buffer of the platform cuda outgrew its addresses");
  const size_t end = round_up(bytes, stream_->driver().properties().page_bytes);
  const Stream::Blocking blocking(*stream_);
  stream_->driver().map(start_ + ends_.back(), end - ends_.back());
  ends_.push_back(end);
}

void Mapping::decommit() noexcept {
  if (ends_.size() > 1 && !stream_->settle()) return;
  while (ends_.size() > 1) {
    const size_t end = ends_.back();
    ends_.pop_back();
    stream_->driver().unmap(start_ + ends_.back(), end - ends_.back());
  }
}

}  // namespace lockstep::gpu
