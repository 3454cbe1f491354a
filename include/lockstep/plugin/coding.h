#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

#include "lockstep/export.h"
#include "lockstep/tensor.h"

/// Block-scaled matrices. An element is a small float, its code, times the scale of its block. That
/// product is taken in float32 and rounded to the matrix's dtype, and is then a weight like any
/// other. So a coded matrix gives the bits of a plain one that holds those values.
namespace lockstep {

enum class Coding : uint8_t {
  kNone,
  kFp8,       ///< E4M3 codes, with a float32 scale for each block of 128 x 128.
  kFp8Ue8m0,  ///< The same, but new scales are rounded up to powers of two.
  kMxfp4,     ///< E2M1 codes, with a power of two for each 32 elements of a row.
};

constexpr bool is_fp8(Coding coding) {
  return coding == Coding::kFp8 || coding == Coding::kFp8Ue8m0;
}

constexpr std::string_view to_string(Coding coding) {
  if (coding == Coding::kNone) return "none";
  return is_fp8(coding) ? "fp8" : "mxfp4";
}

/// A square of this side is made of whole blocks in every coding.
inline constexpr int kCellSide = 128;

constexpr int block_rows(Coding coding) { return is_fp8(coding) ? kCellSide : 1; }
constexpr int block_columns(Coding coding) { return is_fp8(coding) ? kCellSide : 32; }
constexpr int codes_per_byte(Coding coding) { return is_fp8(coding) ? 1 : 2; }

/// Whole blocks in host memory, as checkpoints hold them. The rows of both are contiguous.
struct CodedValues {
  Coding coding = Coding::kNone;
  TensorView codes;   ///< Bytes. Of two codes in one, the lower half comes first.
  TensorView scales;  ///< A float32 for each block.

  Shape shape() const { return {codes.shape[0], codes.shape[1] * codes_per_byte(coding)}; }
};

/// A float with a sign, subnormals and no infinity.
template <int kExponentBits, int kMantissaBits, int kLargestValue>
struct Minifloat {
  static constexpr float kLargest = kLargestValue;

  LOCKSTEP_PORTABLE static float decode(uint32_t code) {
    const uint32_t magnitude = code & ((1 << kSignBit) - 1);
    const float small = static_cast<float>(static_cast<int32_t>(magnitude)) * kStep;
    const uint32_t bits = magnitude >> kMantissaBits == 0 ? std::bit_cast<uint32_t>(small)
                                                          : (magnitude << kDropped) + kGap;
    return std::bit_cast<float>(bits | code >> kSignBit << 31);
  }

  /// The nearest code to a finite x, with ties to even. It compares bits, which vectorises.
  LOCKSTEP_PORTABLE static uint32_t encode(float x) {
    constexpr auto kLargestBits = std::bit_cast<int32_t>(kLargest);
    constexpr float kRounder = kStep * 0x1p23F;  // Its last place is a step.
    const int32_t given = std::bit_cast<int32_t>(x) & 0x7FFFFFFF;
    const int32_t bits = given < kLargestBits ? given : kLargestBits;
    const int32_t small = std::bit_cast<int32_t>(std::bit_cast<float>(bits) + kRounder) -
                          std::bit_cast<int32_t>(kRounder);
    const int32_t half = (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
    const int32_t normal = (bits - kGap + half) >> kDropped;
    const int32_t is_small = bits < kGap + (1 << 23) ? -1 : 0;
    return (small & is_small) | (normal & ~is_small) | std::bit_cast<uint32_t>(x) >> 31 << kSignBit;
  }

 private:
  static constexpr int kSignBit = kExponentBits + kMantissaBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr int32_t kGap = (127 - kBias) << 23;
  static constexpr float kStep = 2.0F / (1 << (kBias + kMantissaBits));  // Between subnormals.
};

using E4m3 = Minifloat<4, 3, 448>;
using E2m1 = Minifloat<2, 1, 6>;

/// MXFP4 stores a scale as the exponent's byte of its float32.
LOCKSTEP_PORTABLE inline uint8_t to_ue8m0(float scale) {
  return static_cast<uint8_t>(std::bit_cast<uint32_t>(scale) >> 23);
}

LOCKSTEP_PORTABLE inline float from_ue8m0(uint32_t exponent) {
  return exponent == 0 ? 0x1p-127F : std::bit_cast<float>(exponent << 23);
}

/// A block is quantised by rounding its values to bfloat16, and encoding each times `factor`.
struct BlockScale {
  float scale = 1;
  float factor = 1;
};

/// For a block whose largest magnitude is that.
LOCKSTEP_PORTABLE inline BlockScale block_scale(Coding coding, float largest) {
  if (largest < 0x1p-100F) return {};
  if (coding == Coding::kFp8) {
    // In the steps of transformers' quantiser, so that the codes and scales are the same.
    const float factor = 1 / largest * E4m3::kLargest;
    return {1 / factor, factor};
  }
  const float least = is_fp8(coding) ? largest / E4m3::kLargest : largest / E2m1::kLargest;
  const auto power = std::bit_cast<float>((std::bit_cast<uint32_t>(least) + 0x7FFFFF) & 0x7F800000);
  // Beyond this, the largest code times the scale would be infinite.
  const float most = is_fp8(coding) ? 0x1p119F : 0x1p125F;
  const float scale = power < most ? power : most;
  return {scale, 1 / scale};
}

}  // namespace lockstep
