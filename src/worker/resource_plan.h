#pragma once

#include "lockstep/info.h"
#include "models/model.h"

namespace lockstep::worker {

/// Resolves the limits and sizes the KV cache, given the memory that each rank may take. Leaves
/// `threads` and `kernel_set` to the caller. Throws ModelError if the model doesn't fit, and
/// InvalidArgument for options that it has no use for.
EnginePlan plan_memory(const models::ModelSpec& spec, const EngineOptions& options,
                       const Platform& platform, int64_t available_bytes);

/// For each of the `ranks` that share this process's CPUs.
int threads_per_rank(const EngineOptions& options, int ranks);

}  // namespace lockstep::worker
