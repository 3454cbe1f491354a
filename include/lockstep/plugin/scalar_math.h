#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "lockstep/export.h"

/// Made of IEEE's basic operations only, since libm's last bit differs between hosts. Compile them
/// without contraction.
namespace lockstep {

/// Never 0 or infinite, so that no product with a logit is NaN.
constexpr float inverse_temperature(float temperature) {
  if (temperature == 0) return 1;
  return std::clamp(1 / temperature, FLT_MIN, FLT_MAX);
}

/// For a finite x > 0.
LOCKSTEP_PORTABLE inline double natural_log(double x) {
  int exponent = 0;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < std::numbers::sqrt2 / 2) {
    mantissa *= 2;
    --exponent;
  }
  // ln m = 2 (s + s^3 / 3 + s^5 / 5 + ...), and |s| < 0.172.
  const double s = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int power = 19; power >= 1; power -= 2) series = series * s * s + 1.0 / power;
  return 2 * s * series + exponent * std::numbers::ln2;
}

/// 0 below e^-60, which keeps slow denormals out of what it multiplies, and finite above.
LOCKSTEP_PORTABLE inline double natural_exp(double x) {
  if (x < -60) return 0;
  if (!(x < 80)) return x > 0 ? 1e35 : x;  // Only a NaN is neither.
  const double twos = std::floor(x * std::numbers::log2e + 0.5);
  const double r = x - twos * std::numbers::ln2;
  double series = 1;
  for (int n = 11; n >= 1; --n) series = 1 + series * r * (1.0 / n);
  return std::ldexp(series, static_cast<int>(twos));
}

/// How much of its state a head of op::DeltaRule keeps, and how strongly it writes.
struct DeltaGates {
  float decay = 1;
  float beta = 0;
};

/// decay = exp(-exp(log_rate) * softplus(a + step_bias)), and beta = sigmoid(b).
LOCKSTEP_PORTABLE inline DeltaGates delta_gates(float b, float a, float log_rate, float step_bias) {
  const double x = double{a} + step_bias;
  const double step = x < 20 ? natural_log(1 + natural_exp(x)) : x;
  return {static_cast<float>(natural_exp(-natural_exp(log_rate) * step)),
          static_cast<float>(1 / (1 + natural_exp(-b)))};
}

struct CosineSine {
  double cosine = 1;
  double sine = 0;
};

/// Within 1e-12 for 0 <= x < 2^24.
LOCKSTEP_PORTABLE inline CosineSine cosine_sine(double x) {
  // x = quarters * pi / 2 + r. The first part of pi / 2 has 24 bits, so its product is exact.
  constexpr double kHalfPiHigh = 0x1.921fb6p0;
  constexpr double kHalfPiLow = -4.371139000186243e-8;
  const double quarters = std::floor(x * (2 / std::numbers::pi) + 0.5);
  const double r = (x - quarters * kHalfPiHigh) - quarters * kHalfPiLow;

  double cosine = 1;
  double sine = 1;
#ifndef __CUDACC__
#pragma GCC unroll 7
#endif
  for (int n = 14; n >= 2; n -= 2) {
    cosine = 1 - cosine * (r * r * (1.0 / (n * (n - 1))));
    sine = 1 - sine * (r * r * (1.0 / (n * (n + 1))));
  }
  sine *= r;

  switch (static_cast<int64_t>(quarters) % 4) {
    case 0: return {cosine, sine};
    case 1: return {-sine, cosine};
    case 2: return {-cosine, -sine};
    default: return {sine, -cosine};
  }
}

}  // namespace lockstep
