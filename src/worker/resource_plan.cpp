#include "worker/resource_plan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/os/host.h"
#include "weights/files/adapter_folder.h"
#include "weights/files/model_folder.h"
#include "weights/hub/hub.h"
#include "worker/peers/control.h"
#include "worker/step/logits_processing.h"
#include "worker/update/adapter_layout.h"

namespace lockstep::worker {
namespace {

// By default the cache leaves half of the free memory to others, such as a trainer.
constexpr int64_t kDefaultKvDivisor = 2;
// On a platform that commits at the start. The rest is for adapters, collectives and the driver.
constexpr double kDefaultUtilization = 0.9;

std::string gibibytes(double bytes) { return fmt::format("{:.2f} GiB", bytes / (1 << 30)); }

void count_heads(const Program& body, RankPlan& plan) {
  for (const Op& op : body.ops) {
    if (const auto* attention = std::get_if<op::PagedAttention>(&op.operation)) {
      plan.kv_heads = attention->cache.heads;
      plan.query_heads = body.type(*op.output).width / attention->cache.head_dim;
    } else if (const auto* latent = std::get_if<op::LatentAttention>(&op.operation)) {
      plan.kv_heads = latent->cache.heads;
      plan.query_heads = static_cast<int>(latent->heads.size());
    }
  }
}

size_t scratch_for_images(const ModelShare& share, const Platform& platform, bool eager) {
  if (!share.takes_images()) return 0;
  const ModelShare::EncoderMemory memory = share.encoder_memory();
  return share.tile_slots_bytes() + memory.bytes +
         platform.scratch_bytes(share.record_patches(memory), eager) +
         platform.scratch_bytes(share.record_tile_tokens(memory), eager);
}

// What other platforms take only if a request needs it, and then in part.
size_t scratch_for_samples(const ModelShare& share, const Platform& platform, bool eager) {
  const PlatformTraits traits = platform.traits();
  if (!traits.commits_at_start) return 0;
  return SampleReader::Layout(traits, share.head_rows(), share.vocab_size()).bytes() +
         LogitsProcessing::bytes(share, platform, eager);
}

// Where a config leaves the choice of layers to the tensors, all of them count.
size_t adapter_bytes(const AdapterConfig& config, ModelShare& share, const Platform& platform) {
  AdapterLayout::Modules modules;
  for (const auto& [module, site] : share.lora_sites()) {
    if (config.targets(module).value_or(true)) modules.insert(module);
  }
  return AdapterLayout(config, modules, share.lora_sites(), platform, share.weights().precision())
      .table.bytes();
}

RankPlan plan_rank(const ModelShare& share, const Platform& platform, bool eager) {
  RankPlan plan{.weight_bytes = static_cast<int64_t>(share.weights().bytes()),
                .kv_bytes_per_token = static_cast<int64_t>(share.kv_block_bytes() / kBlockTokens)};
  for (const layers::ExpertSlots& layer : share.expert_slots())
    plan.expert_bytes += layer.slots.own.size() * static_cast<int64_t>(layer.slot_bytes);
  plan.scratch_bytes = share.hidden_bytes() + share.token_slots_bytes() +
                       share.slot_count() * (sizeof(int32_t) + sizeof(int64_t)) +
                       scratch_for_images(share, platform, eager) +
                       scratch_for_samples(share, platform, eager);
  for (const Role role : share.roles()) {
    const Program body = share.record_body(role);
    plan.scratch_bytes += platform.scratch_bytes(body, eager) +
                          platform.scratch_bytes(share.record_head(role, op::Sample()), eager);
    count_heads(body, plan);
  }
  return plan;
}

void check_dtypes(const EngineOptions& options, const PlatformTraits& traits) {
  const auto require = [&](Dtype dtype, std::string_view option) {
    if (std::ranges::count(traits.dtypes, dtype) > 0) return;
    std::vector<std::string_view> known(traits.dtypes.size());
    std::ranges::transform(traits.dtypes, known.begin(), [](Dtype one) { return to_string(one); });
    fail<InvalidArgument>("the platform {} has no {}; it has {}, so change {} or the platform",
                          options.platform, to_string(dtype), fmt::join(known, " and "), option);
  };
  const weights::Precision precision(options);
  require(precision.compute, "dtype");
  if (precision.is_int8) require(Dtype::kI8, "quantization");
}

void check_options_apply(const models::ModelSpec& spec, const EngineOptions& options) {
  const bool shares_experts = options.expert_tensor_parallel_size > 1;
  if (!spec.uses_experts(options) && (shares_experts || options.enable_eplb)) {
    fail<InvalidArgument>("{} is set, but this {} has no experts",
                          shares_experts ? "expert_tensor_parallel_size" : "enable_eplb",
                          spec.architecture);
  }
  if (options.speculative_method == SpeculativeMethod::kMtp && !spec.build_drafter) {
    fail<InvalidArgument>("this {} has no multi-token-prediction layer; speculate with ngram",
                          spec.architecture);
  }
}

int resolve_max_model_len(const models::ModelSpec& spec, const EngineOptions& options) {
  const int length = options.max_model_len.value_or(spec.positions);
  if (length > spec.max_positions) {
    fail<InvalidArgument>(
        "max_model_len is {}, but the model's max_position_embeddings, with any scaling of its "
        "rope, is {}",
        length, spec.max_positions);
  }
  return length;
}

// How many KV blocks fit beside the weights and the scratch memory on every rank, in a share of
// the available memory. Throws a `Failure` if not one does.
template <typename Failure>
int64_t blocks_that_fit(const EnginePlan& plan, double share) {
  const auto budget = static_cast<int64_t>(share * static_cast<double>(plan.available_bytes));
  int64_t blocks = std::numeric_limits<int32_t>::max();
  for (const RankPlan& rank : plan.ranks) {
    const int64_t block_bytes = rank.kv_bytes_per_token * kBlockTokens;
    const int64_t weights = rank.weight_bytes + rank.adapter_bytes;
    const int64_t rest = budget - weights - rank.scratch_bytes;
    if (rest < block_bytes && share < 1) {
      fail<Failure>(
          "the model does not fit in memory: gpu_memory_utilization gives a rank {} of the "
          "available memory, which is {} MiB, and weights and scratch memory alone need {} MiB",
          share, budget >> 20, (weights + rank.scratch_bytes) >> 20);
    }
    if (rest < block_bytes) {
      fail<Failure>(
          "the model does not fit in memory: in {} a rank needs {} for weights, {} for activations "
          "(see max_num_batched_tokens) and a KV cache, but has {} available",
          plan.dtype, gibibytes(weights), gibibytes(rank.scratch_bytes), gibibytes(budget));
    }
    if (block_bytes > 0) blocks = std::min(blocks, rest / block_bytes);
  }
  return blocks;
}

// Free memory comes and goes, and the advice should still hold at the next start.
int64_t advisable_tokens(int64_t fitting_blocks) {
  return (fitting_blocks - fitting_blocks / 20) * kBlockTokens;
}

// What the cache has if gpu_memory_utilization leaves room for it.
int64_t wanted_kv_blocks(const EnginePlan& plan, const EngineOptions& options,
                         const PlatformTraits& traits) {
  int64_t fitting = blocks_that_fit<ModelError>(plan, 1);
  if (options.kv_cache_tokens) {
    if (*options.kv_cache_tokens <= fitting * kBlockTokens)
      return ceil_div(*options.kv_cache_tokens, kBlockTokens);
    fail<ModelError>(
        "a KV cache of {} tokens does not fit in memory; set kv_cache_tokens to {} at most",
        *options.kv_cache_tokens, advisable_tokens(fitting));
  }
  if (traits.commits_at_start) {
    const std::optional<double> share = options.gpu_memory_utilization;
    fitting = share ? blocks_that_fit<InvalidArgument>(plan, *share)
                    : blocks_that_fit<ModelError>(plan, kDefaultUtilization);
  }
  // With less, the free memory would decide which requests are refused.
  const int64_t longest = ceil_div(plan.max_model_len, kBlockTokens);
  if (longest > fitting) {
    fail<ModelError>("the KV of {} tokens does not fit in memory; set max_model_len to {} at most",
                     plan.max_model_len, advisable_tokens(fitting));
  }
  const bool fills_share = traits.commits_at_start || options.gpu_memory_utilization;
  const int64_t usual = fills_share ? fitting : fitting / kDefaultKvDivisor;
  return std::clamp(usual, longest, options.max_num_seqs * longest);
}

int64_t resolve_kv_blocks(const EnginePlan& plan, const EngineOptions& options,
                          const PlatformTraits& traits) {
  const int64_t wanted = wanted_kv_blocks(plan, options, traits);
  if (!options.gpu_memory_utilization) return wanted;
  return std::min(wanted, blocks_that_fit<InvalidArgument>(plan, *options.gpu_memory_utilization));
}

}  // namespace

AdapterConfigs read_adapter_configs(const EngineOptions& options) {
  AdapterConfigs configs;
  for (const auto& [name, source] : options.lora_modules) {
    configs[name] = weights::read_adapter_config(weights::resolve_model(
        source, weights::ModelFiles::kAdapterConfig, {}, options.download_dir));
  }
  return configs;
}

EnginePlan plan_memory(const models::ModelSpec& spec, const EngineOptions& options,
                       const AdapterConfigs& adapters, const Platform& platform,
                       int64_t available_bytes) {
  const PlatformTraits traits = platform.traits();
  check_dtypes(options, traits);
  if (!options.trace.empty() && !traits.times_ops)
    fail<InvalidArgument>("the platform {} times no ops, so it has no trace", options.platform);
  check_options_apply(spec, options);
  EnginePlan plan{.model_path = options.model,
                  .tokenizer_path = weights::tokenizer_folder(options),
                  .architecture = spec.architecture,
                  .dtype = std::string(to_string(weights::Precision(options).compute)),
                  .platform = options.platform,
                  .keeps_same_bits = traits.keeps_same_bits,
                  .available_bytes = available_bytes,
                  .vocab_size = spec.vocab_size,
                  .max_model_len = resolve_max_model_len(spec, options),
                  .takes_images = spec.vision.has_value()};
  const int tp = options.tensor_parallel_size;
  for (int rank = 0; rank < options.data_parallel_size * tp; ++rank) {
    if (rank >= tp && !spec.uses_experts(options)) {
      plan.ranks.push_back(RankPlan(plan.ranks[rank - tp]));
      continue;
    }
    ModelShare share(spec, options, rank, platform);
    plan.parameters = share.weights().parameters();
    plan.ranks.push_back(plan_rank(share, platform, options.enforce_eager));
    for (const auto& adapter : adapters) {
      for_adapter(adapter.first, [&] {
        plan.ranks.back().adapter_bytes +=
            adapter_bytes(AdapterConfig(adapter.second), share, platform);
      });
    }
  }
  plan.kv_cache_tokens = resolve_kv_blocks(plan, options, traits) * kBlockTokens;
  return plan;
}

int64_t room_for_adapters(const EnginePlan& plan, int rank) {
  const RankPlan& own = plan.ranks[rank];
  return plan.available_bytes - own.weight_bytes - own.scratch_bytes -
         plan.kv_cache_tokens * own.kv_bytes_per_token;
}

int threads_per_rank(const EngineOptions& options, int ranks) {
  return options.threads.value_or(std::max(1, allowed_cpus() / ranks));
}

}  // namespace lockstep::worker
