#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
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

/// The limits of a platform on this host.
struct Roofline {
  double bytes_per_second = 0;  ///< Read from memory.
  double flops = 0;             ///< Of the matrix kernel at its best.
};

/// Of all the ranks of such an engine together. It takes about a second, and throws InvalidArgument
/// for a platform that cannot measure it.
LOCKSTEP_API Roofline measure_roofline(const EngineOptions& options);

/// What one rank holds.
struct RankPlan {
  int query_heads = 0;
  int kv_heads = 0;
  int64_t weight_bytes = 0;            ///< Ranks that share a copy each count an equal part.
  int64_t expert_bytes = 0;            ///< The part of the weights that is routed experts.
  int64_t kv_bytes_per_token = 0;      ///< In the layers that see every earlier token.
  int64_t window_bytes_per_token = 0;  ///< In those that have a sliding window.
  int64_t state_bytes = 0;             ///< Of one sequence, in the recurrent layers.
  int64_t scratch_bytes = 0;           ///< At most; pages are committed as they are used.
  int64_t adapter_bytes = 0;           ///< At most, for the adapters of `lora_modules`.
  int first_layer = 0;                 ///< These two are of its stage.
  int layers = 0;
};

/// The bytes that cross from rank to rank for each token that a replica draws. They are what the
/// ops need when all experts are equally busy; a platform may pad its messages.
struct Traffic {
  int64_t tensor_bytes = 0;    ///< Within the stages.
  int64_t expert_bytes = 0;    ///< To the experts of other ranks, and back.
  int64_t pipeline_bytes = 0;  ///< From each stage to the next.
  int exchanges = 0;           ///< How often a step waits for a link, one time after another.
};

/// An engine's options with every default resolved, and what follows from them.
struct EnginePlan {
  std::string model_path;      ///< The folder, also for a hub name.
  std::string tokenizer_path;  ///< The same, unless the option `tokenizer` names another.
  std::string architecture;    ///< Such as "LlamaForCausalLM".
  std::string dtype;
  /// As the option names it, also if it is the checkpoint that is quantised.
  std::string quantization;
  std::string kv_cache_dtype;  ///< As the option names it.
  std::string platform;        ///< Never "auto".
  std::string kernel_set;
  bool keeps_same_bits = true;  ///< If not, outputs vary with the batch and the layout.
  int64_t available_bytes = 0;  ///< For each rank, before it has taken any.
  int64_t parameters = 0;
  int vocab_size = 0;
  int max_model_len = 0;
  int64_t kv_cache_tokens = 0;
  /// These are 0 unless some layers have a window that is shorter than max_model_len.
  int sliding_window = 0;
  int64_t window_cache_tokens = 0;
  int recurrent_states = 0;
  int max_running_samples = 0;  ///< In a replica: max_num_seqs, unless fewer states fit.
  int threads = 0;
  int ranks_per_device = 1;  ///< They divide its memory.
  bool takes_images = false;
  /// The tokenizer's eos_token, if it ends a sample and no config lists it. Only an Engine knows
  /// it.
  std::optional<int> tokenizer_eos_id;
  std::string chat_template_time;  ///< Of a running engine; the same on all ranks.
  std::vector<RankPlan> ranks;     ///< Replica by replica, and stage by stage.
  Traffic traffic;
};

/// What an Engine would do with these options. Of a hub model only config.json is fetched.
LOCKSTEP_API EnginePlan plan_engine(const EngineOptions& options);
/// The same if each rank had a device with that much memory available. The platform "cuda" then
/// need not run on this host.
LOCKSTEP_API EnginePlan plan_engine_on(const EngineOptions& options, int64_t device_bytes);

/// One way to divide some devices.
struct LayoutPlan {
  int data_parallel_size = 1;
  int pipeline_parallel_size = 1;
  int tensor_parallel_size = 1;
  std::optional<EnginePlan> plan;
  std::string obstacle;  ///< Why it has no plan.
};

/// Plans every layout of that many devices, as one of the two functions above does. A size that
/// `options` has above 1 is kept.
LOCKSTEP_API std::vector<LayoutPlan> plan_layouts(const EngineOptions& options, int devices,
                                                  std::optional<int64_t> device_bytes = {});

/// What a client needs to build prompts of its own.
struct TokenizerInfo {
  std::map<std::string, std::string> special_tokens;  ///< By names such as "eos_token".
  std::string chat_template;                          ///< Empty if there is none.
  /// The "normalizer", "pre_tokenizer" and "decoder" in use, as in tokenizer.json, whose own
  /// tokenizer_config.json may have changed. Empty without a tokenizer.
  std::string stages_json;
};

/// The time that the first rank has spent in one kind of op.
struct OpTime {
  std::string op;
  bool in_prefill = false;  ///< In steps where most rows draw no token.
  double seconds = 0;
  double flops = 0;
  double bytes = 0;
};

/// Empty for a dense model. A load counts pairs of a token and an expert, from all replicas.
struct ExpertStats {
  int64_t rebalances = 0;  ///< Those that have moved all their experts.
  int64_t moved_experts = 0;
  std::vector<int64_t> load_per_rank;                 ///< For each expert-parallel rank.
  std::vector<std::vector<int64_t>> load_per_expert;  ///< For each layer that has experts.
};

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
  int64_t moved_samples = 0;  ///< From one replica to another.
  int64_t running_samples = 0;
  int64_t waiting_samples = 0;
  int64_t kv_tokens_in_use = 0;
  int64_t peak_kv_tokens = 0;        ///< The sum of the replicas' peaks.
  int64_t window_tokens_in_use = 0;  ///< Likewise, in the layers that have a sliding window.
  int64_t peak_window_tokens = 0;
  int64_t peak_recurrent_states = 0;
  int64_t accepted_drafts = 0;
  int64_t rejected_drafts = 0;
  int64_t encoded_tiles = 0;      ///< Tiles of images that went through the vision encoder.
  double collective_seconds = 0;  ///< Of the first rank, where its platform times its ops.
  double scheduling_seconds = 0;  ///< That leaders spent outside the steps, and not waiting.
  std::vector<int64_t> requests_per_replica;
  ExpertStats experts;
  std::vector<OpTime> op_times;

  /// The share in use of the fuller kind of KV cache, over all replicas.
  double kv_usage(const EnginePlan& plan) const {
    const auto share = [&](int64_t used, int64_t room) {
      return room > 0 ? static_cast<double>(used) /
                            static_cast<double>(room * std::ssize(requests_per_replica))
                      : 0;
    };
    return std::max(share(kv_tokens_in_use, plan.kv_cache_tokens),
                    share(window_tokens_in_use, plan.window_cache_tokens));
  }

  /// The share of the drafts that were accepted, if there were any.
  std::optional<double> acceptance_rate() const {
    const int64_t drafts = accepted_drafts + rejected_drafts;
    if (drafts == 0) return std::nullopt;
    return static_cast<double>(accepted_drafts) / static_cast<double>(drafts);
  }
};

}  // namespace lockstep
