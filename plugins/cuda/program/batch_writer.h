#pragma once

#include <vector>

#include "program/attention_plan.h"
#include "program/extent.h"

namespace lockstep::gpu {

/// What a program's kernels need to be told about a batch, besides its lists.
struct BatchNeeds {
  int rank = 0;
  int ranks = 1;
  std::vector<int32_t> adapters;  ///< Their ids, in the order of the tables of factors.
  std::vector<AttentionGeometry> attentions;
  bool has_full_cache = false;
  bool has_window_cache = false;
  bool has_states = false;
};

/// A DeviceBatch is followed by an AttentionWork for each geometry.
inline const AttentionWork* attention_work(const DeviceBatch* batch, size_t geometry) {
  return reinterpret_cast<const AttentionWork*>(batch + 1) + geometry;
}

/// The tile for which the jobs of adapters are cut.
constexpr int adapter_tile(const Extent& extent) { return extent.inputs <= 64 ? 0 : 2; }

/// The bytes that are the batch's DeviceBatch once they are copied to `address`.
std::vector<std::byte> write_batch(const BatchNeeds& needs, const Batch& batch,
                                   const Extent& extent, uint32_t number, const std::byte* address);

}  // namespace lockstep::gpu
