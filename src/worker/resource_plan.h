#pragma once

#include <span>

#include "lockstep/info.h"
#include "models/model.h"

namespace lockstep::worker {

/// The text of each adapter's config, by its name.
using AdapterConfigs = std::map<std::string, std::string>;

/// Of the adapters in `lora_modules`. Throws ModelError.
AdapterConfigs read_adapter_configs(const EngineOptions& options);

/// Whether the replicas on one host can hold one copy of the weights between them.
bool can_share_weights(const models::ModelSpec& spec, const EngineOptions& options,
                       const Platform& platform);

/// Resolves the limits and sizes the KV cache, given the memory that each rank may take. Leaves
/// `parameters`, `threads` and `kernel_set` to the caller. Throws ModelError if the model doesn't
/// fit, and InvalidArgument for options that it has no use for. `weight_sharers` says for
/// each rank how many hold its copy of the weights, of which each counts an equal part.
EnginePlan plan_memory(const models::ModelSpec& spec, const EngineOptions& options,
                       const AdapterConfigs& adapters, const Platform& platform,
                       int64_t available_bytes, std::span<const int> weight_sharers = {});

/// What the model and a full KV cache leave of a rank's memory.
int64_t room_for_adapters(const EnginePlan& plan, int rank);

/// For each of the `ranks` that share this process's CPUs.
int threads_per_rank(const EngineOptions& options, int ranks);

}  // namespace lockstep::worker
