#include <algorithm>
#include <utility>

#include "base/error.h"
#include "lockstep/weights.h"
#include "weights/files/safetensors.h"

namespace lockstep {
namespace {

constexpr int64_t kReadBytes = 16 << 20;
// A piece holds whole entries of the first axis, and the largest of those is one fused expert.
constexpr int64_t kMaxRowBytes = 512 << 20;

NamedTensor rows_of(const weights::HeaderEntry& entry, int64_t first, int64_t count,
                    const void* data) {
  Shape shape = entry.shape;
  Shape offset = Shape::filled(shape.ndim(), 0);
  if (shape.ndim() > 0) {
    shape[0] = count;
    offset[0] = first;
  }
  return {entry.name, TensorView::contiguous(data, entry.dtype, shape),
          NamedTensor::Shard{entry.shape, offset}};
}

int64_t row_count(const weights::HeaderEntry& entry) {
  return entry.shape.ndim() > 0 ? entry.shape[0] : 1;
}

int64_t row_bytes(const weights::HeaderEntry& entry) {
  return (entry.end - entry.begin) / std::max<int64_t>(row_count(entry), 1);
}

}  // namespace

struct SafetensorsReader::State {
  // The buffer grows as bytes come, so that a size that is merely claimed costs nothing.
  std::string_view take(int64_t bytes, std::string_view what) {
    for (int64_t filled = 0; filled < bytes;) {
      const int64_t end = std::min(bytes, filled + kReadBytes);
      if (std::ssize(buffer) < end) buffer.resize(end);
      const size_t got =
          read(std::as_writable_bytes(std::span(buffer).subspan(filled, end - filled)));
      if (got == 0) fail<InvalidArgument>("the safetensors stream ends within {}", what);
      filled += static_cast<int64_t>(got);
    }
    return std::string_view(buffer).substr(0, bytes);
  }

  Read read;
  std::string buffer;
  std::vector<weights::HeaderEntry> entries;
  size_t entry = 0;
  int64_t row = 0;
};

SafetensorsReader::SafetensorsReader(Read read)
    : state_(std::make_unique<State>(State{std::move(read)})) {
  const int64_t length =
      weights::parse_header_length(state_->take(weights::kHeaderPrefixBytes, "its header"));
  state_->entries = weights::parse_header(state_->take(length, "its header")).entries;
  for (const weights::HeaderEntry& entry : state_->entries) {
    if (row_bytes(entry) <= kMaxRowBytes) continue;
    fail<InvalidArgument>("a row of {} takes {} bytes; the limit is {} MiB", entry.name,
                          row_bytes(entry), kMaxRowBytes >> 20);
  }
}

SafetensorsReader::~SafetensorsReader() = default;

std::vector<NamedTensor> SafetensorsReader::outline() const {
  static constexpr double kScalar = 0;  // It has no empty shard, and no model has one as a weight.
  std::vector<NamedTensor> tensors;
  tensors.reserve(state_->entries.size());
  for (const weights::HeaderEntry& entry : state_->entries)
    tensors.push_back(rows_of(entry, 0, 0, &kScalar));
  return tensors;
}

std::optional<NamedTensor> SafetensorsReader::next() {
  State& state = *state_;
  if (state.entry == state.entries.size()) {
    std::byte extra{};
    if (state.read({&extra, 1}) == 0) return std::nullopt;
    fail<InvalidArgument>("the safetensors stream goes on after its last tensor");
  }
  const weights::HeaderEntry& entry = state.entries[state.entry];
  const int64_t first = state.row;
  const int64_t left = row_count(entry) - first;
  const int64_t bytes = row_bytes(entry);
  const int64_t count = bytes > 0 ? std::clamp<int64_t>(kReadBytes / bytes, 1, left) : left;
  const std::string_view values = state.take(count * bytes, entry.name);
  state.row = count < left ? first + count : 0;
  if (state.row == 0) ++state.entry;
  return rows_of(entry, first, count, values.data());
}

}  // namespace lockstep
