#pragma once

// What Hopper's tensor cores compute for BF16 inputs and FP32 sums, bit for bit, in host code.
//
// One step takes a sum and 16 exact products. It aligns the 17 terms to the largest exponent among
// them, cuts each towards zero after 25 fractional bits, adds them exactly, and cuts the total
// towards zero to a float. So the order within a step does not matter, and the order of steps does.
//
// It equals all 15,000 results that Khattak and Mikaitis (arXiv 2512.07004) recorded on the H100,
// H200 and B200. Those are of ordinary size, so subnormals and overflow are unchecked. Ampere and
// Ada take other steps and give other bits.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

namespace lockstep::gpu::tensor_core {

inline constexpr int kDepth = 16;         ///< Products in a step.
inline constexpr int kFractionBits = 25;  ///< Kept of each term, below the largest exponent.
inline constexpr int kLeastAlignment = -133;
inline constexpr uint32_t kNanBits = 0x7fffffff;

inline float widen(uint16_t bf16) { return std::bit_cast<float>(uint32_t{bf16} << 16); }

/// The exponent as stored, which is -126 for subnormals. A zero's is too low to count.
inline int stored_exponent(float x) {
  const int field = static_cast<int>(std::bit_cast<uint32_t>(x) >> 23 & 0xff);
  return x == 0 ? -1000 : std::max(field, 1) - 127;
}

inline double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

/// Rounds towards zero, except that 2^128 and more is infinite, and that a zero is positive.
inline float cut_to_float(double x) {
  if (std::abs(x) >= 0x1p128) return x > 0 ? INFINITY : -INFINITY;
  if (std::abs(x) < 0x1p-126) return static_cast<float>(static_cast<int>(x * 0x1p149) * 0x1p-149);
  constexpr uint64_t kDroppedBits = (uint64_t{1} << 29) - 1;
  return static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(x) & ~kDroppedBits));
}

/// One side of a step, taken apart once for all the steps that use it.
struct Factors {
  double values[kDepth];
  int exponents[kDepth];
  bool is_finite = true;
  bool is_zero = true;

  Factors() = default;
  explicit Factors(const uint16_t* bf16) {
    for (int k = 0; k < kDepth; ++k) {
      values[k] = widen(bf16[k]);
      exponents[k] = stored_exponent(widen(bf16[k]));
      is_finite &= std::isfinite(values[k]);
      is_zero &= values[k] == 0;
    }
  }
};

/// sum + a . b, as one mma.m16n8k16 gives it for each of its outputs.
inline float step(float sum, const Factors& a, const Factors& b) {
  if (!a.is_finite || !b.is_finite || !std::isfinite(sum)) {
    double total = sum;
    for (int k = 0; k < kDepth; ++k) total += a.values[k] * b.values[k];
    return std::isnan(total) ? std::bit_cast<float>(kNanBits) : static_cast<float>(total);
  }
  if (a.is_zero || b.is_zero) return sum + 0.0F;  // As below, but sooner.
  // A product is not normalised first: its exponent is that of its factors, added.
  int largest = std::max(stored_exponent(sum), kLeastAlignment);
  for (int k = 0; k < kDepth; ++k) largest = std::max(largest, a.exponents[k] + b.exponents[k]);

  const double to_units = power_of_two(kFractionBits - largest);
  int32_t product_units = 0;  // Each is below 2^27.
  for (int k = 0; k < kDepth; ++k)
    product_units += static_cast<int32_t>(a.values[k] * b.values[k] * to_units);
  const int64_t units = int64_t{product_units} + static_cast<int32_t>(sum * to_units);
  return cut_to_float(static_cast<double>(units) * power_of_two(largest - kFractionBits));
}

/// The steps over `depth` elements, in order. `depth` is a multiple of kDepth.
inline float chain(const uint16_t* a, const uint16_t* b, size_t depth, float sum = 0) {
  for (size_t k = 0; k < depth; k += kDepth) sum = step(sum, Factors(a + k), Factors(b + k));
  return sum;
}

}  // namespace lockstep::gpu::tensor_core
