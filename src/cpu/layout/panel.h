#pragma once

#include <cstddef>
#include <cstdint>

#include "base/range.h"
#include "lockstep/tensor.h"

/// The one packed layout, for weights, keys and values alike.
///
/// A panel holds 32 outputs of a matrix product. It is a list of 128-byte lines, one per step along
/// the summed axis (the depth): a float32 for each output, two consecutive bfloat16, or four int8.
/// Outputs lie on the SIMD lanes, so each is one chain of multiply-adds whatever the rows, threads
/// or ranks.
///
/// int8 weights are stored plus 128, for the unsigned side of VNNI's dot product. Their depth is
/// padded to whole blocks, and a last line holds the outputs' scales.
namespace lockstep::cpu {

inline constexpr int kPanelWidth = 32;
inline constexpr size_t kLaneBytes = 4;
inline constexpr size_t kLineBytes = kPanelWidth * kLaneBytes;

constexpr int64_t panel_count(int64_t outputs) { return ceil_div(outputs, kPanelWidth); }

/// A row of int8 activations is a list of these. One scale for a whole row would let a few huge
/// elements, which trained models have, round the others away.
struct Int8Block {
  static constexpr int kSize = 64;
  static constexpr int kLines = kSize / kLaneBytes;
  static constexpr int kWeightOffset = 128;

  int8_t values[kSize];
  float scale;
  int32_t correction;  ///< Cancels the weights' offset.
};

constexpr size_t row_bytes(Dtype dtype, int64_t width) {
  if (dtype == Dtype::kI8) return ceil_div(width, Int8Block::kSize) * sizeof(Int8Block);
  return width * size_of(dtype);
}

constexpr int64_t panel_lines(Dtype dtype, int64_t depth) {
  if (dtype == Dtype::kI8) return ceil_div(depth, Int8Block::kSize) * Int8Block::kLines + 1;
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
