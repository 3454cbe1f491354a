#pragma once

// Functions of single numbers. None is a toolkit's, so that its version changes no bit.

#include "kernels/activation.h"
#include "kernels/kernel.h"

namespace lockstep::gpu {

inline constexpr float kLog2E = 1.44269504F;

LOCKSTEP_DEVICE Bf16 to_bf16(float x) { return static_cast<Bf16>(pack_bf16(x, 0)); }
LOCKSTEP_DEVICE float widen(Bf16 x) { return float_of(uint32_t{x} << 16); }
LOCKSTEP_DEVICE bool is_finite(float x) { return (bits_of(x) & 0x7f800000) != 0x7f800000; }

/// 2^x for x <= 0, within 2e-7 of it. It is exact for a whole x, and 0 below -126.5.
LOCKSTEP_DEVICE float two_to_the(float x) {
  constexpr float kRounder = 0x1.8p23F;  // A sum with it has the nearest integer in its low bits.
  const float bounded = maximum(x, -127);
  const float shifted = bounded + kRounder;
  const float f = bounded - (shifted - kRounder);
  float series = fmaf(1.5403530e-4F, f, 1.3333558e-3F);  // (ln 2)^k / k!
  series = fmaf(series, f, 9.6181291e-3F);
  series = fmaf(series, f, 5.5504109e-2F);
  series = fmaf(series, f, 0.24022651F);
  series = fmaf(series, f, 0.69314718F);
  return fmaf(series, f, 1.0F) * float_of((bits_of(shifted) + 127) << 23);
}

LOCKSTEP_DEVICE float sigmoid(float x) {
  const float small = two_to_the(-fabsf(x) * kLog2E);
  return (x >= 0 ? 1 : small) / (1 + small);
}

LOCKSTEP_DEVICE float rough_sigmoid(float x) {
  return rough_inverse(1 + rough_two_to_the(x * -kLog2E));
}

/// Near 0 the quotient would lose its digits to 1 - e, and the series is exact there.
LOCKSTEP_DEVICE float hyperbolic_tangent(float x) {
  const float square = x * x;
  if (square < 0.09F) {
    const float tail = fmaf(fmaf(62.0F / 2835, square, -17.0F / 315), square, 2.0F / 15);
    return x * fmaf(fmaf(tail, square, -1.0F / 3), square, 1.0F);
  }
  const float e = two_to_the(fabsf(x) * (-2 * kLog2E));
  return (x < 0 ? e - 1 : 1 - e) / (1 + e);
}

/// (1 + tanh(u)) / 2 is sigmoid(2 u), and this is that 2 u.
LOCKSTEP_DEVICE float gelu_logit(float x) { return 1.59576912F * fmaf(0.044715F * x * x, x, x); }
LOCKSTEP_DEVICE float gelu(float x) { return x * sigmoid(gelu_logit(x)); }

/// The tensor cores stand still while a product's epilogue does this, so it must be short.
LOCKSTEP_DEVICE float activate(const Activation& activation, float gate, float up) {
  float logit = activation.kind == Activation::Kind::kGelu ? gelu_logit(gate) : gate;
  if (activation.kind == Activation::Kind::kClamped) {
    gate = lesser(gate, activation.limit);  // Both keep a NaN in their first argument.
    up = greater(lesser(up, activation.limit), -activation.limit) + 1;
    logit = activation.alpha * gate;
  }
  return gate * rough_sigmoid(logit) * up;
}

/// What a norm multiplies by.
LOCKSTEP_DEVICE float inverse_root(float squares, int width, float epsilon) {
  return 1 / sqrtf(squares / static_cast<float>(width) + epsilon);
}

/// An integer in the order of the floats, in which the two zeros are equal. Not even a NaN has the
/// largest, which is left as a bound.
LOCKSTEP_DEVICE uint32_t order_of(float x) {
  const uint32_t bits = bits_of(x + 0.0F);
  return bits >> 31 != 0 ? ~bits : lesser(bits | 0x80000000, UINT32_MAX - 1);
}

/// The higher the better: by value, and among equal values the lower index.
LOCKSTEP_DEVICE uint64_t standing_of(uint32_t order, int index) {
  return uint64_t{order} << 32 | ~static_cast<uint32_t>(index);
}

LOCKSTEP_DEVICE int index_in(uint64_t standing) {
  return static_cast<int>(~static_cast<uint32_t>(standing));
}

}  // namespace lockstep::gpu
