#include "tensor/quantizer.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "base/range.h"
#include "tensor/floats.h"

namespace lockstep {
namespace {

template <typename T>
std::span<const T> row_of(const TensorView& matrix, int64_t row) {
  return {static_cast<const T*>(matrix.data) + row * matrix.strides[0],
          static_cast<size_t>(matrix.shape[1])};
}

float largest_magnitude(const BFloat16* block, int64_t rows, int64_t columns, int64_t stride) {
  int16_t largest = 0;
  for (int64_t row = 0; row < rows; ++row, block += stride) {
    for (int64_t i = 0; i < columns; ++i)
      largest = std::max(largest, static_cast<int16_t>(block[i].bits & 0x7FFF));
  }
  return std::bit_cast<float>(int32_t{largest} << 16);
}

void encode_run(Coding coding, const BFloat16* __restrict values, int64_t count, float factor,
                uint8_t* __restrict out) {
  const auto scaled = [&](int64_t i) { return static_cast<float>(values[i]) * factor; };
  if (is_fp8(coding)) {
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<uint8_t>(E4m3::encode(scaled(i)));
    return;
  }
  for (int64_t i = 0; i < count / 2; ++i) {
    out[i] =
        static_cast<uint8_t>(E2m1::encode(scaled(2 * i)) | E2m1::encode(scaled(2 * i + 1)) << 4);
  }
}

void decode_run(Coding coding, const uint8_t* __restrict codes, int64_t count, float scale,
                float* __restrict out) {
  if (is_fp8(coding)) {
    for (int64_t i = 0; i < count; ++i) out[i] = E4m3::decode(codes[i]) * scale;
    return;
  }
  for (int64_t i = 0; i < count / 2; ++i) {
    out[2 * i] = E2m1::decode(codes[i] & 15) * scale;
    out[2 * i + 1] = E2m1::decode(codes[i] >> 4) * scale;
  }
}

}  // namespace

void BlockQuantizer::round_rows(const TensorView& rows) {
  const int64_t width = rows.shape[1];
  const int64_t step = rows.strides[1];
  rounded_.resize(rows.numel());
  with_float_type(rows.dtype, [&]<typename Given>(Given) {
    for (int64_t row = 0; row < rows.shape[0]; ++row) {
      const Given* given = static_cast<const Given*>(rows.data) + row * rows.strides[0];
      BFloat16* out = &rounded_[row * width];
      for (int64_t i = 0; i < width; ++i) out[i] = convert_float<BFloat16>(given[i * step]);
    }
  });
}

CodedValues BlockQuantizer::quantize(Coding coding, const TensorView& values) {
  const int64_t width = values.shape[1];
  const int64_t height = block_rows(coding);
  const int64_t length = block_columns(coding);
  const int64_t per_byte = codes_per_byte(coding);
  const Shape bytes{values.shape[0], width / per_byte};
  const Shape blocks{ceil_div(values.shape[0], height), ceil_div(width, length)};
  codes_.resize(bytes.numel());
  scales_.resize(blocks.numel());
  float* next_scale = scales_.data();
  for (int64_t top = 0; top < values.shape[0]; top += height) {
    const int64_t rows = std::min(height, values.shape[0] - top);
    round_rows(values.narrow(0, top, rows));
    for (int64_t left = 0; left < width; left += length) {
      const int64_t columns = std::min(length, width - left);
      const auto [scale, factor] =
          block_scale(coding, largest_magnitude(&rounded_[left], rows, columns, width));
      *next_scale++ = scale;
      for (int64_t row = 0; row < rows; ++row) {
        encode_run(coding, &rounded_[row * width + left], columns, factor,
                   &codes_[(top + row) * bytes[1] + left / per_byte]);
      }
    }
  }
  return {coding, TensorView::contiguous(codes_.data(), Dtype::kU8, bytes),
          TensorView::contiguous(scales_.data(), Dtype::kF32, blocks)};
}

TensorView BlockQuantizer::dequantize(const CodedValues& coded) {
  const Coding coding = coded.coding;
  const Shape shape = coded.shape();
  const int64_t length = block_columns(coding);
  values_.resize(shape.numel());
  for (int64_t row = 0; row < shape[0]; ++row) {
    const std::span codes = row_of<uint8_t>(coded.codes, row);
    int64_t left = 0;
    for (const float scale : row_of<float>(coded.scales, row / block_rows(coding))) {
      decode_run(coding, &codes[left / codes_per_byte(coding)], std::min(length, shape[1] - left),
                 scale, &values_[row * shape[1] + left]);
      left += length;
    }
  }
  return TensorView::contiguous(values_.data(), Dtype::kF32, shape);
}

bool is_finite(const CodedValues& coded) {
  const float largest_code = is_fp8(coded.coding) ? E4m3::kLargest : E2m1::kLargest;
  for (int64_t row = 0; row < coded.scales.shape[0]; ++row) {
    for (const float scale : row_of<float>(coded.scales, row)) {
      if (!std::isfinite(static_cast<float>(BFloat16(scale * largest_code)))) return false;
    }
  }
  constexpr uint8_t kNan = 0x7F;  // Of either sign. E2M1 has none.
  uint8_t largest = 0;
  for (int64_t row = 0; is_fp8(coded.coding) && row < coded.codes.shape[0]; ++row) {
    for (const uint8_t code : row_of<uint8_t>(coded.codes, row))
      largest = std::max<uint8_t>(largest, code & kNan);
  }
  return largest != kNan;
}

}  // namespace lockstep
