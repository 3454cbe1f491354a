#pragma once

#include "cpu/layout/kv_layout.h"
#include "cpu/stages/stage.h"

namespace lockstep::cpu {

/// One layer's cache, with its addresses resolved.
struct KvView {
  KvView(const Memory& memory, const KvCache& description)
      : cache(description), layout(cache), base(memory.address(cache.location)) {}

  /// Of the block that is number `index` in a sequence.
  std::byte* keys(const Batch& batch, const Chunk& sequence, int64_t index, int64_t head) const {
    const size_t block = batch.block_table[sequence.table_for(cache.window) + index];
    return base + block * cache.block_stride + head * layout.head_bytes();
  }

  KvCache cache;
  KvLayout layout;
  std::byte* base;
};

}  // namespace lockstep::cpu
