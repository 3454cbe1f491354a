#pragma once

#include "lockstep/info.h"
#include "lockstep/plugin/platform.h"

/// How a rank's memory is divided among the kinds of cache.
namespace lockstep::worker {

/// Sets the plan's kv_cache_tokens, window_cache_tokens and recurrent_states, from its ranks and
/// its available memory. Throws ModelError if the model does not fit, and InvalidArgument if it is
/// gpu_memory_utilization that leaves too little.
void size_caches(EnginePlan& plan, const EngineOptions& options, const PlatformTraits& traits);

/// Of all three, when they are full.
int64_t cache_bytes(const EnginePlan& plan, const RankPlan& rank);

/// How many blocks a pool may keep for prefixes that nobody uses.
int spare_blocks(const EnginePlan& plan, const EngineOptions& options, const PlatformTraits& traits,
                 int weight_sharers = 1);

}  // namespace lockstep::worker
