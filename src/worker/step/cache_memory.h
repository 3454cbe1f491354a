#pragma once

#include "lockstep/info.h"
#include "platform/region.h"
#include "sched/step_plan.h"

namespace lockstep::worker {

/// A rank's memory for each kind of cache.
class CacheMemory {
 public:
  CacheMemory(Platform& platform, const EnginePlan& plan, const PerCache<size_t>& block_bytes)
      : platform_(platform),
        block_bytes_(block_bytes),
        regions_{
            {platform, MemoryTag::kKvCache, plan.kv_cache_tokens / kBlockTokens * block_bytes.full},
            {platform, MemoryTag::kKvCache,
             plan.window_cache_tokens / kBlockTokens * block_bytes.window},
            {platform, MemoryTag::kKvCache, plan.recurrent_states * block_bytes.state}} {}

  PerCache<Location> starts() const {
    return {regions_.full.start(), regions_.window.start(), regions_.state.start()};
  }

  /// Commits the blocks that a step uses, and makes its copies.
  void prepare(const sched::StepPlan& plan) {
    for (const CacheKind kind : kCacheKinds) {
      const size_t bytes = block_bytes_[kind];
      if (bytes == 0) continue;
      regions_[kind].grow_to(plan.extents[kind] * bytes);
      const Location start = regions_[kind].start();
      for (const auto [destination, source] : plan.copies[kind])
        platform_.copy(start + destination * bytes, start + source * bytes, bytes);
    }
  }

  void grow_to_capacity() {
    for (const CacheKind kind : kCacheKinds) regions_[kind].grow_to_capacity();
  }

  void decommit() {
    for (const CacheKind kind : kCacheKinds) regions_[kind].decommit();
  }

 private:
  Platform& platform_;
  PerCache<size_t> block_bytes_;
  PerCache<Region> regions_;
};

}  // namespace lockstep::worker
