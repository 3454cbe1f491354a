#pragma once

#include <vector>

#include "kernels/attention.h"

namespace lockstep::gpu {

/// All that the cutting of attention's work depends on, besides the batch.
struct AttentionGeometry {
  int queries_per_row = 1;
  int bundle_queries = 0;
  int kv_heads = 0;
  int blocks = 0;    ///< Of the kernel's grid.
  int partials = 0;  ///< How many spans of single rows there is room for.
  bool is_causal = true;
  int window = 0;

  bool operator==(const AttentionGeometry&) const = default;
};

/// An AttentionWork in host memory. No choice made here changes a bit of the result.
///
/// Sequences with few rows give each span to another block, so that one long sequence fills the
/// card. Neighbours that have a span's KV blocks in common, as a prompt's samples do, then share
/// the bundles of that span, and so read its keys once.
struct AttentionPlan {
  AttentionPlan(const AttentionGeometry& geometry, const Batch& batch);

  std::vector<AttentionItem> items;
  std::vector<int32_t> members;
  std::vector<int32_t> first_partials;
  std::vector<int32_t> split_rows;
};

}  // namespace lockstep::gpu
