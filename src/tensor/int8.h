#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "tensor/floats.h"

namespace lockstep {

/// The one rule by which a matrix becomes int8, which the digest depends on: each row is rounded to
/// bfloat16, and then to the nearest multiple of its largest magnitude / 127.
class RowQuantizer {
 public:
  /// Writes the multiples for a row of finite values, and returns what they are multiples of.
  float quantize(const TensorView& matrix, int64_t row, int8_t* out) {
    constexpr float kLevels = 127;
    constexpr float kNegligible = 1e-30F;  // Keeps the inverse finite.
    constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.

    rounded_.resize(matrix.shape[1]);
    const std::span<float> values = rounded_;
    with_float_type(matrix.dtype, [&]<typename Given>(Given) {
      round_row(static_cast<const Given*>(matrix.data) + row * matrix.strides[0], matrix.strides[1],
                values);
    });
    const float largest = largest_magnitude(values);
    const float inverse = largest > kNegligible ? kLevels / largest : 0;
    for (size_t i = 0; i < values.size(); ++i)
      out[i] = static_cast<int8_t>(std::bit_cast<int32_t>(values[i] * inverse + kRounder));
    return largest / kLevels;
  }

 private:
  template <typename Given>
  static void round_row(const Given* row, int64_t stride, std::span<float> out) {
    for (int64_t i = 0; i < std::ssize(out); ++i)
      out[i] = static_cast<float>(convert_float<BFloat16>(row[i * stride]));
  }

  // Compares the bits, which the compiler can vectorise without -ffast-math.
  static float largest_magnitude(std::span<const float> values) {
    int32_t largest = 0;
    for (const float value : values)
      largest = std::max(largest, std::bit_cast<int32_t>(value) & 0x7FFFFFFF);
    return std::bit_cast<float>(largest);
  }

  std::vector<float> rounded_;
};

}  // namespace lockstep
