#include "cpu/layout/kv_layout.h"

#include <cfloat>
#include <cmath>
#include <cstring>

#include "cpu/layout/coded_panel.h"
#include "cpu/runtime/prefetch.h"
#include "tensor/half.h"

namespace lockstep::cpu {
namespace {

// Two tokens share each lane of a line. Whole lanes are read and written, which vectorises.
void write_halves(std::byte* line, bool is_upper, const std::byte* values, size_t count) {
  auto* __restrict lanes = reinterpret_cast<uint32_t*>(line);
  const auto* __restrict halves = reinterpret_cast<const uint16_t*>(values);
  const uint32_t kept = is_upper ? 0xFFFF : 0xFFFF0000;
  const int shift = is_upper ? 16 : 0;
  for (size_t i = 0; i < count; ++i) lanes[i] = (lanes[i] & kept) | uint32_t{halves[i]} << shift;
}

constexpr CodedLayout kFp8Lines(Coding::kFp8, 0);
constexpr uint32_t kFp8Nan = 0x7F;

// Calls place(index, code) for each element of a row of bfloat16.
template <typename Place>
void encode_row(const std::byte* row, int64_t size, const Place& place) {
  const auto* values = reinterpret_cast<const BFloat16*>(row);
  for (int64_t first = 0; first < size; first += kPanelWidth) {
    const int64_t count = std::min<int64_t>(kPanelWidth, size - first);
    uint8_t codes[kPanelWidth];  // Apart from the scattering, this loop vectorises.
    for (int64_t i = 0; i < count; ++i) {
      const auto value = static_cast<float>(values[first + i]);
      codes[i] = E4m3::encode(value) | (std::abs(value) <= FLT_MAX ? 0 : kFp8Nan);
    }
    for (int64_t i = 0; i < count; ++i) place(static_cast<size_t>(first + i), std::byte{codes[i]});
  }
}

void transpose_float32(const std::byte* keys, size_t lines, std::byte* out) {
  for (size_t line = 0; line < lines; ++line) {
    for (size_t token = 0; token < kBlockTokens; ++token) {
      std::memcpy(out + token * kLineBytes + line * kLaneBytes,
                  keys + line * kLineBytes + token * kLaneBytes, kLaneBytes);
    }
  }
}

// A key's lane pairs two elements and a value's pairs two tokens. So this takes four tokens from
// two lines, and gives four elements to two lines.
void transpose_bfloat16(const std::byte* keys, size_t lines, std::byte* out) {
  using Halves = uint16_t __attribute__((vector_size(16)));
  constexpr size_t kVectors = kLineBytes / sizeof(Halves);
  const auto* from = reinterpret_cast<const Halves*>(keys);
  auto* to = reinterpret_cast<Halves*>(out);
  for (size_t line = 0; line < lines; line += 2) {
    for (size_t i = 0; i < kVectors; ++i) {
      const Halves a = from[line * kVectors + i];
      const Halves b = from[std::min(line + 1, lines - 1) * kVectors + i];
      to[2 * i * kVectors + line / 2] = __builtin_shufflevector(a, b, 0, 2, 1, 3, 8, 10, 9, 11);
      to[(2 * i + 1) * kVectors + line / 2] =
          __builtin_shufflevector(a, b, 4, 6, 5, 7, 12, 14, 13, 15);
    }
  }
}

}  // namespace

void KvLayout::clear_values(std::byte* head) const {
  std::memset(head + value_offset(), 0, head_bytes() - value_offset());
}

void KvLayout::claim_slots(const std::byte* head, size_t slot, int count) const {
  if (count > kBlockTokens / 2) return prefetch_for_writing(head, head_bytes());
  prefetch_for_writing(head + slot * kLaneBytes, key_bytes, kLineBytes);
  const size_t line = slot * value_panel_bytes / kBlockTokens / kLineBytes;
  for (size_t panel = key_bytes; panel < head_bytes(); panel += value_panel_bytes)
    prefetch_for_writing(head + panel + line * kLineBytes, kLineBytes);
}

void KvLayout::write_key(std::byte* head, size_t slot, const std::byte* key) const {
  if (is_fp8) {
    if (key_dim % 2 != 0) head[kFp8Lines.code_offset(slot, key_dim)] = {};  // As below.
    return encode_row(key, key_dim, [=](size_t i, std::byte code) {
      head[kFp8Lines.code_offset(slot, i)] = code;
    });
  }
  const size_t bytes = row_bytes(dtype, key_dim);
  std::byte* lane = head + slot * kLaneBytes;
  for (size_t line = 0; line < bytes / kLaneBytes; ++line, lane += kLineBytes, key += kLaneBytes) {
    std::memcpy(lane, key, kLaneBytes);
  }
  if (bytes % kLaneBytes == 0) return;
  std::memset(lane, 0, kLaneBytes);  // Its other half meets a 0, which would not hide a stale NaN.
  std::memcpy(lane, key, kLaneBytes / 2);
}

void KvLayout::write_value(std::byte* head, size_t slot, const std::byte* value) const {
  std::byte* panel = head + key_bytes;
  if (is_fp8) {
    return encode_row(value, value_dim, [=, size = value_panel_bytes](size_t i, std::byte code) {
      panel[i / kPanelWidth * size + kFp8Lines.code_offset(i % kPanelWidth, slot)] = code;
    });
  }
  for (int64_t first = 0; first < value_dim; first += kPanelWidth, panel += value_panel_bytes) {
    const size_t count = std::min<size_t>(kPanelWidth, value_dim - first);
    const std::byte* part = value + first * size_of(dtype);
    if (dtype == Dtype::kBF16) {
      write_halves(panel + slot / 2 * kLineBytes, slot % 2 != 0, part, count);
    } else {
      std::memcpy(panel + slot * kLineBytes, part, count * sizeof(float));
    }
  }
}

const std::byte* KvLayout::transpose_keys(const std::byte* lines, size_t count,
                                          std::byte* room) const {
  if (dtype == Dtype::kBF16) {
    transpose_bfloat16(lines, count, room);
  } else {
    transpose_float32(lines, count, room);
  }
  return room;
}

}  // namespace lockstep::cpu
