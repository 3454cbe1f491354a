#include "cpu/layout/packing.h"

#include <cstring>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "cpu/layout/coded_panel.h"
#include "tensor/floats.h"
#include "tensor/int8.h"
#include "tensor/quantizer.h"

namespace lockstep::cpu {
namespace {

// Kernels read vectors as float32, whatever they were rounded to.
Dtype stored_dtype(Dtype dtype, const Shape& shape) {
  return shape.ndim() == 1 ? Dtype::kF32 : dtype;
}

template <typename Stored>
Stored* row_start(Stored* storage, const Weight& weight, int64_t row) {
  const size_t panel_size = panel_bytes(weight.dtype, weight.shape[1]) / sizeof(Stored);
  return storage + row / kPanelWidth * panel_size + panel_index<Stored>(row % kPanelWidth, 0);
}

// Calls transfer(stored element, given element) for all of the box.
template <typename Stored, typename Given, typename Transfer>
void for_each_pair(Stored* storage, const Weight& weight, const Box& box, const TensorView& values,
                   const Transfer& transfer) {
  auto* given = static_cast<Given*>(values.data);
  for (int64_t i = 0; i < box.extent[0]; ++i, given += values.strides[0]) {
    if (weight.shape.ndim() == 1) {
      transfer(storage[box.offset[0] + i], *given);
      continue;
    }
    Stored* row = row_start(storage, weight, box.offset[0] + i);
    for (int64_t k = 0; k < box.extent[1]; ++k) {
      transfer(row[panel_index<Stored>(0, box.offset[1] + k)], given[k * values.strides[1]]);
    }
  }
}

template <typename Transfer>
void transfer_box(std::byte* storage, const Weight& weight, const Box& box,
                  const TensorView& values, const Transfer& transfer) {
  with_float_type(stored_dtype(weight.dtype, weight.shape), [&]<typename Stored>(Stored) {
    with_float_type(values.dtype, [&]<typename Given>(Given) {
      for_each_pair<Stored, Given>(reinterpret_cast<Stored*>(storage), weight, box, values,
                                   transfer);
    });
  });
}

constexpr int64_t kSquare = 4;

void transpose_square(std::byte* to, const std::byte* from, int64_t stride) {
  using Lanes = uint32_t __attribute__((vector_size(kSquare * kLaneBytes)));
  Lanes rows[kSquare];
  for (int64_t i = 0; i < kSquare; ++i) std::memcpy(&rows[i], from + i * stride, sizeof(Lanes));
  const Lanes low01 = __builtin_shufflevector(rows[0], rows[1], 0, 4, 1, 5);
  const Lanes low23 = __builtin_shufflevector(rows[2], rows[3], 0, 4, 1, 5);
  const Lanes high01 = __builtin_shufflevector(rows[0], rows[1], 2, 6, 3, 7);
  const Lanes high23 = __builtin_shufflevector(rows[2], rows[3], 2, 6, 3, 7);
  const Lanes columns[] = {__builtin_shufflevector(low01, low23, 0, 1, 4, 5),
                           __builtin_shufflevector(low01, low23, 2, 3, 6, 7),
                           __builtin_shufflevector(high01, high23, 0, 1, 4, 5),
                           __builtin_shufflevector(high01, high23, 2, 3, 6, 7)};
  for (int64_t i = 0; i < kSquare; ++i)
    std::memcpy(to + i * kLineBytes, &columns[i], sizeof(Lanes));
}

// Fills a block of lines at a time, which stays in the L1 cache. The hardware prefetches neither 32
// rows nor such stores, so each square fetches a cache line of the next block on both sides.
void transpose_squares(std::byte* to, const std::byte* from, int64_t stride, int64_t rows,
                       int64_t lines) {
  constexpr int64_t kBlockLines = 32;
  constexpr size_t kSquareBytes = kSquare * kSquare * kLaneBytes;
  for (int64_t first = 0; first < lines; first += kBlockLines) {
    const int64_t end = std::min(first + kBlockLines, lines);
    const std::byte* ahead = to + end * kLineBytes;
    for (int64_t row = 0; row < rows; row += kSquare) {
      for (int64_t line = first; line < end; line += kSquare, ahead += kSquareBytes) {
        const std::byte* square = from + row * stride + line * kLaneBytes;
        __builtin_prefetch(ahead, 1);
        __builtin_prefetch(square + line / kSquare % kSquare * stride + kBlockLines * kLaneBytes, 0,
                           2);
        transpose_square(to + line * kLineBytes + row * kLaneBytes, square, stride);
      }
    }
  }
}

#if defined(__x86_64__)
// Four lanes of eight rows become eight lanes of four lines.
[[gnu::target("avx2"), gnu::always_inline]] inline void transpose_two_squares(__m256i* lines,
                                                                              const std::byte* from,
                                                                              int64_t stride) {
  __m256i rows[kSquare];
  for (int64_t i = 0; i < kSquare; ++i) {
    rows[i] = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(from + (i + kSquare) * stride),
                                  reinterpret_cast<const __m128i*>(from + i * stride));
  }
  const __m256i low01 = _mm256_unpacklo_epi32(rows[0], rows[1]);
  const __m256i low23 = _mm256_unpacklo_epi32(rows[2], rows[3]);
  const __m256i high01 = _mm256_unpackhi_epi32(rows[0], rows[1]);
  const __m256i high23 = _mm256_unpackhi_epi32(rows[2], rows[3]);
  lines[0] = _mm256_unpacklo_epi64(low01, low23);
  lines[1] = _mm256_unpackhi_epi64(low01, low23);
  lines[2] = _mm256_unpacklo_epi64(high01, high23);
  lines[3] = _mm256_unpackhi_epi64(high01, high23);
}

// It writes whole cache lines past the cache, so the old weights are not read first. Meanwhile it
// prefetches the next panel's rows, in the order in which they lie.
[[gnu::target("avx2")]] void stream_panel_avx2(std::byte* to, const std::byte* from, int64_t stride,
                                               int64_t lines) {
  constexpr int64_t kCacheLineBytes = 64;
  constexpr int64_t kRows = kCacheLineBytes / kLaneBytes;
  const std::byte* ahead = from + kPanelWidth * stride;
  for (int64_t line = 0; line < lines; line += kSquare) {
    for (int64_t row = 0; row < kPanelWidth; row += kRows) {
      __m256i left[kSquare];
      __m256i right[kSquare];
      const std::byte* corner = from + row * stride + line * kLaneBytes;
      transpose_two_squares(left, corner, stride);
      transpose_two_squares(right, corner + kRows / 2 * stride, stride);
      for (int64_t i = 0; i < kSquare; ++i, ahead += kCacheLineBytes) {
        __builtin_prefetch(ahead, 0, 2);
        auto* out = reinterpret_cast<__m256i*>(to + (line + i) * kLineBytes + row * kLaneBytes);
        _mm256_stream_si256(out, left[i]);
        _mm256_stream_si256(out + 1, right[i]);
      }
    }
  }
  _mm_sfence();
}
#endif

void transpose_rows(std::byte* to, const std::byte* from, int64_t stride, int64_t rows,
                    int64_t lines) {
#if defined(__x86_64__)
  const bool is_aligned = reinterpret_cast<uintptr_t>(to) % sizeof(__m256i) == 0;
  if (rows == kPanelWidth && is_aligned && __builtin_cpu_supports("avx2"))
    return stream_panel_avx2(to, from, stride, lines);
#endif
  transpose_squares(to, from, stride, rows, lines);
}

// The usual case needs no conversion: it transposes whole lanes.
bool transpose_lanes(std::byte* storage, const Weight& weight, const Box& box,
                     const TensorView& values) {
  if (weight.shape.ndim() != 2 || values.dtype != weight.dtype) return false;
  const size_t element = size_of(weight.dtype);
  const int64_t depth = weight.shape[1];
  if (box.extent[1] != depth || values.strides[1] != 1 || depth * element % kLaneBytes != 0) {
    return false;
  }
  const int64_t stride = values.strides[0] * static_cast<int64_t>(element);
  const int64_t lines = panel_lines(weight.dtype, depth);
  for (int64_t done = 0; done < box.extent[0];) {
    const int64_t row = box.offset[0] + done;
    const int64_t rows = std::min(kPanelWidth - row % kPanelWidth, box.extent[0] - done);
    std::byte* to =
        storage + row / kPanelWidth * lines * kLineBytes + row % kPanelWidth * kLaneBytes;
    const std::byte* from = static_cast<const std::byte*>(values.data) + done * stride;
    const int64_t square_rows = lines % kSquare == 0 ? rows - rows % kSquare : 0;
    transpose_rows(to, from, stride, square_rows, lines);
    for (int64_t i = square_rows; i < rows; ++i) {
      for (int64_t line = 0; line < lines; ++line) {
        std::memcpy(to + line * kLineBytes + i * kLaneBytes, from + i * stride + line * kLaneBytes,
                    kLaneBytes);
      }
    }
    done += rows;
  }
  return true;
}

// The last lane of a row of odd length is summed whole, so its spare half must be zero.
void clear_padding(std::byte* storage, const Weight& weight, const Box& box) {
  if (weight.shape.ndim() != 2 || weight.dtype != Dtype::kBF16) return;
  const int64_t depth = weight.shape[1];
  if (depth % 2 == 0 || box.offset[1] + box.extent[1] < depth) return;
  for (int64_t i = 0; i < box.extent[0]; ++i) {
    BFloat16* row = row_start(reinterpret_cast<BFloat16*>(storage), weight, box.offset[0] + i);
    row[panel_index<BFloat16>(0, depth)] = BFloat16();
  }
}

// An int8 row's first lane. Its scale is in the same lane of the panel's last line.
template <typename Byte>
Byte* int8_row(Byte* storage, const Weight& weight, int64_t row) {
  return storage + row / kPanelWidth * panel_bytes(Dtype::kI8, weight.shape[1]) +
         row % kPanelWidth * kLaneBytes;
}

void pack_int8(std::byte* storage, const Weight& weight, const Box& box, const TensorView& values) {
  const int64_t lines = panel_lines(Dtype::kI8, weight.shape[1]) - 1;
  RowQuantizer quantizer;
  std::vector<int8_t> row(lines * kLaneBytes);
  for (int64_t i = 0; i < box.extent[0]; ++i) {
    const float scale = quantizer.quantize(values, i, row.data());
    std::byte* lane = int8_row(storage, weight, box.offset[0] + i);
    for (int64_t line = 0; line < lines; ++line, lane += kLineBytes) {
      uint32_t four = 0;
      std::memcpy(&four, &row[line * kLaneBytes], kLaneBytes);
      four ^= 0x80808080;  // Adds 128 to each.
      std::memcpy(lane, &four, kLaneBytes);
    }
    std::memcpy(lane, &scale, sizeof scale);
  }
}

template <typename Given>
void unpack_int8(const std::byte* storage, const Weight& weight, const Box& box,
                 const TensorView& values) {
  const int64_t lines = panel_lines(Dtype::kI8, weight.shape[1]) - 1;
  for (int64_t i = 0; i < box.extent[0]; ++i) {
    const std::byte* row = int8_row(storage, weight, box.offset[0] + i);
    float scale = 0;
    std::memcpy(&scale, row + lines * kLineBytes, sizeof scale);
    Given* const given = static_cast<Given*>(values.data) + i * values.strides[0];
    for (int64_t k = 0; k < box.extent[1]; ++k) {
      const auto stored = static_cast<int>(row[panel_index<uint8_t>(0, box.offset[1] + k)]);
      const auto level = static_cast<float>(stored - Int8Block::kWeightOffset);
      given[k * values.strides[1]] = convert_float<Given>(level * scale);
    }
  }
}

}  // namespace

size_t packed_bytes(Dtype dtype, const Shape& shape) {
  if (shape.ndim() == 1) return round_up(shape[0] * sizeof(float), kLineBytes);
  return panel_count(shape[0]) * panel_bytes(dtype, shape[1]);
}

void pack(std::byte* storage, const Weight& weight, const Box& box, const TensorView& values) {
  if (weight.coding != Coding::kNone)
    return pack_codes(storage, weight, box, BlockQuantizer().quantize(weight.coding, values));
  if (weight.dtype == Dtype::kI8) return pack_int8(storage, weight, box, values);
  if (transpose_lanes(storage, weight, box, values)) return;
  transfer_box(storage, weight, box, values, [&]<typename Stored>(Stored& stored, auto given) {
    const bool is_rounded = weight.dtype == Dtype::kBF16;
    stored = is_rounded ? convert_float<Stored>(convert_float<BFloat16>(given))
                        : convert_float<Stored>(given);
  });
  clear_padding(storage, weight, box);
}

void unpack(const std::byte* storage, const Weight& weight, const Box& box,
            const TensorView& values) {
  if (weight.coding != Coding::kNone) return unpack_codes(storage, weight, box, values);
  if (weight.dtype == Dtype::kI8) {
    return with_float_type(values.dtype, [&]<typename Given>(Given) {
      unpack_int8<Given>(storage, weight, box, values);
    });
  }
  transfer_box(
      const_cast<std::byte*>(storage), weight, box, values,
      []<typename Given>(auto stored, Given& given) { given = convert_float<Given>(stored); });
}

}  // namespace lockstep::cpu
