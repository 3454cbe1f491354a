#include "runtime/stream.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace lockstep::gpu {

// Pinning memory waits for the device, so its buffers are used again.
class Stream::PendingDownload final : public Download {
 public:
  PendingDownload(Stream& stream, const std::byte* from, size_t bytes)
      : stream_(stream), bytes_(bytes), capacity_(std::bit_ceil(greater<size_t>(bytes, 64 << 10))) {
    {
      const std::lock_guard lock(stream.mutex_);
      if (auto spare = stream.spare_buffers_.extract(capacity_)) buffer_ = spare.mapped();
    }
    const Blocking blocking(stream);
    if (!buffer_) buffer_ = stream.driver().allocate_pinned(capacity_);
    if (bytes > 0) stream.driver().copy(buffer_.get(), from, bytes);
    arrival_ = stream.driver().record();
  }

  // The copy may still be queued, but the buffer's next one comes after it.
  ~PendingDownload() override {
    const std::lock_guard lock(stream_.mutex_);
    stream_.spare_buffers_.emplace(capacity_, std::move(buffer_));
  }

  std::span<const std::byte> wait() override {
    stream_.wait(*arrival_);
    return {buffer_.get(), bytes_};
  }

 private:
  Stream& stream_;
  size_t bytes_;
  size_t capacity_;
  std::shared_ptr<std::byte> buffer_;
  std::unique_ptr<Event> arrival_;
};

Stream::Blocking::Blocking(Stream& stream) : stream_(stream) {
  if (stream.blockers_ == 0) stream.blocked_since_ = Clock::now();
  ++stream.blockers_;
}

Stream::Stream(std::unique_ptr<Driver> driver) : driver_(std::move(driver)) {
  for (Segment& segment : ring_) segment.memory = driver_->allocate_pinned(kSegmentBytes);
}

// Freeing pinned memory waits for the device, so that of a stuck one is left to the process's end.
Stream::~Stream() {
  if (settle()) return;
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): push_back() would end the process too.
  static auto& abandoned = *new std::vector<std::shared_ptr<std::byte>>;
  for (const Segment& segment : ring_) abandoned.push_back(segment.memory);
  for (const auto& [bytes, buffer] : spare_buffers_) abandoned.push_back(buffer);
}

std::span<std::byte> Stream::take_pinned(size_t bytes) {
  bytes = lesser(bytes, kSegmentBytes);
  if (used_bytes_ + bytes > kSegmentBytes) {
    ring_[segment_].last_use = driver_->record();
    const size_t next = (segment_ + 1) % ring_.size();
    if (Event* last_use = ring_[next].last_use.get(); last_use && !last_use->is_reached())
      wait(*last_use);
    segment_ = next;
    used_bytes_ = 0;
  }
  const std::span taken(ring_[segment_].memory.get() + used_bytes_, bytes);
  used_bytes_ += round_up(bytes, kAlignment);
  return taken;
}

void Stream::upload(std::byte* to, std::span<const std::byte> from) {
  const std::lock_guard lock(ring_mutex_);
  const Blocking blocking(*this);
  for (size_t done = 0; done < from.size();) {
    const std::span<std::byte> pinned = take_pinned(from.size() - done);
    std::memcpy(pinned.data(), from.data() + done, pinned.size());
    driver_->copy(to + done, pinned.data(), pinned.size());
    done += pinned.size();
  }
}

std::unique_ptr<Download> Stream::start_download(const std::byte* from, size_t bytes) {
  return std::make_unique<PendingDownload>(*this, from, bytes);
}

// One piece crosses the bus while the one before is copied out.
void Stream::download(std::span<std::byte> to, const std::byte* from) {
  const auto start = [&](size_t at) {
    return start_download(from + at, lesser(to.size() - at, kSegmentBytes));
  };
  for (auto [at, piece] = std::pair(size_t{0}, start(0)); piece; at += kSegmentBytes) {
    auto next = at + kSegmentBytes < to.size() ? start(at + kSegmentBytes) : nullptr;
    std::ranges::copy(piece->wait(), to.subspan(at).begin());
    piece = std::move(next);
  }
}

void Stream::wait(Event& event) {
  const Blocking blocking(*this);
  while (!event.wait_for(std::chrono::milliseconds(10))) check_dependencies();
  check_dependencies();
}

// A failed dependency has been aborted, so the stream comes to its end unless the device is stuck.
bool Stream::settle() noexcept {
  try {
    try {
      if (!is_stuck_) synchronize();
    } catch (const CommError&) {
      is_stuck_ = !driver_->record()->wait_for(std::chrono::seconds(10));
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a failed device runs nothing.
  }
  return !is_stuck_;
}

void Stream::add(const Dependency& dependency) {
  const std::lock_guard lock(mutex_);
  dependencies_.push_back(&dependency);
}

void Stream::remove(const Dependency& dependency) {
  const std::lock_guard lock(mutex_);
  std::erase(dependencies_, &dependency);
}

bool Stream::allows_graphs() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(dependencies_, &Dependency::allows_graphs);
}

void Stream::check_dependencies() const {
  const std::lock_guard lock(mutex_);
  for (const Dependency* dependency : dependencies_) dependency->check();
}

Stream::Clock::duration Stream::blocked_for() const {
  if (blockers_ == 0) return {};
  const Clock::time_point since = blocked_since_;
  return Clock::now() - since;
}

}  // namespace lockstep::gpu
