#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep::gpu {

/// The bits of a bfloat16.
using Bf16 = uint16_t;

/// Of every weight and value, as the fastest products want it.
inline constexpr size_t kAlignment = 256;

template <typename T>
constexpr T ceil_div(T a, int64_t b) {
  return (a + static_cast<T>(b) - 1) / static_cast<T>(b);
}

template <typename T>
constexpr T round_up(T a, int64_t multiple) {
  return ceil_div(a, multiple) * static_cast<T>(multiple);
}

/// The stride of rows of that width, with which each starts on 16 bytes. The padding may hold
/// anything, NaN too, and never enters a sum.
constexpr int padded(int64_t width) { return static_cast<int>(round_up(width, 8)); }

// Kernels pass constants to these, and a reference to one would need its address on the device.
template <typename T>
constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

}  // namespace lockstep::gpu
