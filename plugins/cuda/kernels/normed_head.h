#pragma once

#include "kernels/arithmetic.h"
#include "kernels/rowwise.h"

namespace lockstep::gpu {

/// The kernels that give each head to a warp have this many in a block.
inline constexpr int kHeadsInBlock = 4;

LOCKSTEP_DEVICE int head_task() { return block_index() * kHeadsInBlock + warp_index(); }

/// A head, or a part of one, after its norm. A warp works on it.
struct NormedHead {
  const float* x;
  int width;
  HeadNorm norm;
  float inverse = 1;

  LOCKSTEP_DEVICE NormedHead(const float* values, int count, HeadNorm own_norm = {})
      : x(values), width(count), norm(own_norm) {
    if (norm.scale == nullptr) return;
    float squares = 0;
    for (int i = lane_index(); i < width; i += kLanes) squares = fmaf(x[i], x[i], squares);
    inverse = inverse_root(warp_reduce(squares, Sum()), width, norm.epsilon);
  }

  LOCKSTEP_DEVICE float at(int i) const {
    return norm.scale != nullptr ? x[i] * inverse * (norm.scale[i] + norm.offset) : x[i];
  }

  LOCKSTEP_DEVICE void store(Bf16* out) const {
    for (int i = lane_index(); i < width; i += kLanes) out[i] = to_bf16(at(i));
  }

  /// Neighbours end up half a head apart, in queries and keys alike, which no score notices.
  LOCKSTEP_DEVICE void rotate(Bf16* out, const float* angles, bool pairs_neighbours) const {
    const int half = width / 2;
    for (int i = lane_index(); i < half; i += kLanes) {
      const float a = at(pairs_neighbours ? 2 * i : i);
      const float b = at(pairs_neighbours ? 2 * i + 1 : half + i);
      out[i] = to_bf16(fmaf(a, angles[i], -b * angles[half + i]));
      out[half + i] = to_bf16(fmaf(b, angles[i], a * angles[half + i]));
    }
  }
};

}  // namespace lockstep::gpu
