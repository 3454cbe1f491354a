#pragma once

#include "launch.h"

namespace lockstep::aten {

/// One layer's KV cache in a launch. A block is a list of planes [tokens, head_dim]: each head's
/// keys and then, unless they are latent, each head's values.
class PagedCache {
 public:
  /// What the copies of keys and the scores of one product may take.
  static constexpr int64_t kWorkspaceBytes = 256 << 20;

  /// As in op::PagedAttention.
  struct Scoring {
    float scale = 1;
    float soft_cap = 0;
    at::Tensor sinks;  ///< Undefined, or [heads, 1, queries of a head, 1].
  };

  static size_t block_bytes(const KvShape& shape);

  PagedCache(Launch& launch, const KvCache& cache);

  /// Takes [rows, planes, head_dim].
  void write(const at::Tensor& entries) const;
  /// Causal attention of [heads, rows, queries of a head, head_dim]. The result is float32, and has
  /// the values' width on its last axis.
  at::Tensor attend(const at::Tensor& queries, const Scoring& scoring) const;

 private:
  struct Writes;
  struct Sequences;
  struct Reads;

  Writes plan_writes() const;
  Reads plan_reads(int64_t queries_per_row) const;
  Sequences pad_together(const std::vector<Chunk>& chunks) const;
  at::Tensor attend_in(const Sequences& sequences, const at::Tensor& queries,
                       const Scoring& scoring) const;

  Launch& step_;
  const KvCache& cache_;
  int64_t planes_per_block_;
  int64_t block_stride_;  // In planes.
  at::Tensor planes_;     // From this layer's first, with the other layers' between its own.
};

}  // namespace lockstep::aten
