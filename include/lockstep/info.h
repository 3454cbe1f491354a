#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/export.h"
#include "lockstep/options.h"

namespace lockstep {

struct SystemInfo {
  std::string version;
  std::string kernel_set;                ///< The one that the CPU platform would use.
  std::vector<std::string> kernel_sets;  ///< All that this CPU runs, slowest first.
  std::vector<std::string> platforms;
  std::vector<std::string> backends;
  int cpus = 0;  ///< Allowed by affinity and cgroup.
  int64_t available_memory_bytes = 0;
};

LOCKSTEP_API SystemInfo system_info();

/// What one tensor-parallel rank holds. Every replica is cut alike.
struct RankPlan {
  int query_heads = 0;
  int kv_heads = 0;
  int64_t weight_bytes = 0;
  int64_t kv_bytes_per_token = 0;
  int64_t scratch_bytes = 0;  ///< At most; pages are committed as they are used.
};

/// An engine's options with every default resolved, and what follows from them.
struct EnginePlan {
  std::string model_path;    ///< The folder, also for a hub name.
  std::string architecture;  ///< Such as "LlamaForCausalLM".
  std::string dtype;
  std::string kernel_set;
  int64_t parameters = 0;
  int vocab_size = 0;
  int max_model_len = 0;
  int64_t kv_cache_tokens = 0;
  int threads = 0;
  std::vector<RankPlan> ranks;
};

/// What an Engine would do with these options. Of a hub model only config.json is fetched.
LOCKSTEP_API EnginePlan plan_engine(const EngineOptions& options);

/// Counters since the engine started, over all replicas. They include every request whose last
/// output has been delivered.
struct EngineStats {
  int64_t steps = 0;
  int64_t prompt_tokens = 0;     ///< Once per request, whatever its n.
  int64_t generated_tokens = 0;  ///< Over all samples.
  int64_t computed_tokens = 0;   ///< Rows that went through the model.
  int64_t cached_tokens = 0;     ///< Prompt tokens found in the prefix cache.
  int64_t prefill_chunks = 0;    ///< Times that a prompt was cut short by a step's token limit.
  int64_t preemptions = 0;
  int64_t kv_tokens_in_use = 0;
  int64_t peak_kv_tokens = 0;  ///< The sum of the replicas' peaks.
  std::vector<int64_t> requests_per_replica;
};

}  // namespace lockstep
