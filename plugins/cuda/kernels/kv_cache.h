#pragma once

#include <lockstep/plugin/program.h>

#include "kernels/device_batch.h"

namespace lockstep::gpu {

/// One layer's cache. For each head, a block holds the keys of its tokens and then their values, a
/// padded row for each token. A latent cache has no values.
struct KvView {
  std::byte* start = nullptr;
  size_t block_stride = 0;
  KvShape shape;
  int window = 0;  ///< As in KvCache.

  static constexpr size_t block_bytes(const KvShape& of) {
    const size_t rows = size_t{kBlockTokens} * of.heads * (of.latent_dim > 0 ? 1 : 2);
    return round_up(rows * padded(of.head_dim) * sizeof(Bf16), kAlignment);
  }

  constexpr int stride() const { return padded(shape.head_dim); }
  constexpr int value_dim() const {
    return shape.latent_dim > 0 ? shape.latent_dim : shape.head_dim;
  }
  /// From a key to its value, in elements.
  constexpr int value_offset() const { return shape.latent_dim > 0 ? 0 : kBlockTokens * stride(); }

  LOCKSTEP_PORTABLE Bf16* key(int block, int head, int slot) const {
    return reinterpret_cast<Bf16*>(start + block * block_stride) +
           (head * (kBlockTokens * stride() + value_offset()) + slot * stride());
  }
};

}  // namespace lockstep::gpu
