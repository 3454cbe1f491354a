#pragma once

#include <cstddef>
#include <cstdint>

#include "base/range.h"
#include "lockstep/tensor.h"

/// The one packed layout, for weights, keys and values alike.
///
/// A panel holds 32 outputs of a matrix product. It is a list of 128-byte lines, one per step along
/// the summed axis (the depth): a float32 for each output, or two consecutive bfloat16. Outputs lie
/// on the SIMD lanes, so each is one chain of multiply-adds whatever the rows, threads or ranks.
namespace lockstep::cpu {

inline constexpr int kPanelWidth = 32;
inline constexpr size_t kLaneBytes = 4;
inline constexpr size_t kLineBytes = kPanelWidth * kLaneBytes;

constexpr int64_t panel_count(int64_t outputs) { return ceil_div(outputs, kPanelWidth); }

constexpr int64_t panel_lines(Dtype dtype, int64_t depth) {
  return ceil_div(depth * size_of(dtype), kLaneBytes);
}

constexpr size_t panel_bytes(Dtype dtype, int64_t depth) {
  return panel_lines(dtype, depth) * kLineBytes;
}

/// Where element `k` of one output lies in its panel, counted in elements.
template <typename T>
constexpr size_t panel_index(size_t output, size_t k) {
  constexpr size_t kPerLane = kLaneBytes / sizeof(T);
  return (k / kPerLane * kPanelWidth + output) * kPerLane + k % kPerLane;
}

}  // namespace lockstep::cpu
