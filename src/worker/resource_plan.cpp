#include "worker/resource_plan.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/os/host.h"
#include "fields/enum_names.h"
#include "lockstep/plugin/sharing.h"
#include "weights/files/adapter_folder.h"
#include "weights/files/model_folder.h"
#include "weights/hub/hub.h"
#include "worker/cache_plan.h"
#include "worker/peers/control.h"
#include "worker/step/logits_processing.h"
#include "worker/traffic.h"
#include "worker/update/adapter_layout.h"

namespace lockstep::worker {
namespace {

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
  if (!traits.commits_at_start || !share.is_last_stage()) return 0;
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

// Adds its part of the traffic, in which a drafter's passes do not count.
RankPlan plan_rank(const ModelShare& share, const Platform& platform, bool eager,
                   Traffic& traffic) {
  RankPlan plan{
      .weight_bytes = static_cast<int64_t>(share.weights().bytes()),
      .kv_bytes_per_token = static_cast<int64_t>(share.block_bytes().full / kBlockTokens),
      .window_bytes_per_token = static_cast<int64_t>(share.block_bytes().window / kBlockTokens),
      .state_bytes = static_cast<int64_t>(share.block_bytes().state),
      .first_layer = static_cast<int>(share.layers().begin),
      .layers = static_cast<int>(share.layers().size())};
  for (const layers::ExpertSlots& layer : share.expert_slots())
    plan.expert_bytes += layer.slots.own.size() * static_cast<int64_t>(layer.slot_bytes);
  const int64_t handed_over = share.handover_width() * int64_t{sizeof(float)};
  if (!share.is_last_stage()) traffic.pipeline_bytes += handed_over;
  plan.scratch_bytes =
      share.hidden_bytes() + handed_over * share.max_tokens() + share.token_slots_bytes() +
      share.slot_count() * (sizeof(int32_t) + sizeof(int64_t)) +
      scratch_for_images(share, platform, eager) + scratch_for_samples(share, platform, eager);
  for (const Role role : share.roles()) {
    const auto count = [&](const Program& program) {
      plan.scratch_bytes += platform.scratch_bytes(program, eager);
      count_heads(program, plan);
      if (role == Role::kTarget) add_traffic(program, share.weights().precision().compute, traffic);
    };
    count(share.record_body(role));
    if (share.is_last_stage()) count(share.record_head(role, op::Sample()));
  }
  return plan;
}

// A rank of a later replica differs from the first replica's only in its share of the experts. So
// few need a plan of their own, which takes a while for a large model.
void plan_ranks(const models::ModelSpec& spec, const EngineOptions& options,
                const AdapterConfigs& adapters, const Platform& platform, EnginePlan& plan) {
  const comm::Mesh mesh = layers::mesh_of(options);
  const int run = options.expert_tensor_parallel_size;
  std::vector<int64_t> slot_counts(mesh.size());  // Of each run, and the same in every layer.
  const auto kind_of = [&](int rank) {
    const int place = mesh.mc2_rank(rank);
    return std::tuple(rank % options.replica_size(), place % run, slot_counts[place / run]);
  };
  const auto plan_one = [&](int rank, Traffic& traffic) {
    ModelShare share(spec, options, rank, platform);
    plan.sliding_window = std::max(plan.sliding_window, share.window());
    if (!share.expert_slots().empty()) slot_counts = share.expert_slots().front().slots.widths;
    RankPlan one = plan_rank(share, platform, options.enforce_eager, traffic);
    for (const auto& adapter : adapters) {
      for_adapter(adapter.first, [&] {
        one.adapter_bytes += adapter_bytes(AdapterConfig(adapter.second), share, platform);
      });
    }
    return one;
  };
  // A pipeline's tokens also return from its last stage.
  plan.traffic.exchanges = options.pipeline_parallel_size > 1 ? options.pipeline_parallel_size : 0;
  for (int rank = 0; rank < options.replica_size(); ++rank)
    plan.ranks.push_back(plan_one(rank, plan.traffic));
  std::map<decltype(kind_of(0)), int> first_of_kind;
  for (int rank = 0; rank < mesh.size(); ++rank) {
    const int first = first_of_kind.emplace(kind_of(rank), rank).first->second;
    if (rank < options.replica_size()) continue;
    Traffic of_another_replica;
    plan.ranks.push_back(first < rank ? plan.ranks[first] : plan_one(rank, of_another_replica));
  }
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
  if (options.always_speculates() && spec.is_recurrent) {
    fail<InvalidArgument>(
        "this {} has recurrent layers, which cannot take back a wrong draft; leave out "
        "speculative_method",
        spec.architecture);
  }
  if (options.speculative_method == SpeculativeMethod::kMtp && !spec.build_drafter) {
    fail<InvalidArgument>("this {} has no multi-token-prediction layer; speculate with ngram",
                          spec.architecture);
  }
  if (options.speculative_method == SpeculativeMethod::kMtp && options.pipeline_parallel_size > 1) {
    fail<InvalidArgument>(
        "speculative_method mtp does not go with pipeline_parallel_size, since each draft would "
        "hold up all stages; speculate with ngram");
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

}  // namespace

AdapterConfigs read_adapter_configs(const EngineOptions& options) {
  AdapterConfigs configs;
  for (const auto& [name, source] : options.lora_modules) {
    configs[name] = weights::read_adapter_config(weights::resolve_model(
        source, weights::ModelFiles::kAdapterConfig, {}, options.download_dir));
  }
  return configs;
}

// Under a rendezvous each replica has its own updates. Experts differ from replica to replica, and
// lie among the other weights.
bool can_share_weights(const models::ModelSpec& spec, const EngineOptions& options,
                       const Platform& platform) {
  if (options.data_parallel_size == 1 || options.rendezvous || spec.uses_experts(options))
    return false;
  const auto* sharing = dynamic_cast<const MemorySharing*>(&platform);
  return sharing != nullptr && sharing->can_share();
}

EnginePlan plan_memory(const models::ModelSpec& spec, const EngineOptions& options,
                       const AdapterConfigs& adapters, const Platform& platform,
                       int64_t available_bytes, std::span<const int> weight_sharers) {
  const PlatformTraits traits = platform.traits();
  check_dtypes(options, traits);
  if (!options.trace.empty() && !traits.times_ops)
    fail<InvalidArgument>("the platform {} times no ops, so it has no trace", options.platform);
  check_options_apply(spec, options);

  EnginePlan plan{.model_path = options.model,
                  .tokenizer_path = weights::tokenizer_folder(options),
                  .architecture = spec.architecture,
                  .dtype = std::string(to_string(weights::Precision(options).compute)),
                  .quantization = std::string(name_of(spec.precision(options).method())),
                  .kv_cache_dtype = std::string(name_of(options.kv_cache_dtype)),
                  .platform = options.platform,
                  .keeps_same_bits = traits.keeps_same_bits,
                  .available_bytes = available_bytes,
                  .vocab_size = spec.vocab_size,
                  .max_model_len = resolve_max_model_len(spec, options),
                  .takes_images = spec.vision.has_value()};
  plan_ranks(spec, options, adapters, platform, plan);
  for (size_t rank = 0; rank < weight_sharers.size(); ++rank) {
    int64_t& bytes = plan.ranks[rank].weight_bytes;
    bytes = ceil_div(bytes, weight_sharers[rank]);
  }
  size_caches(plan, options, traits);
  return plan;
}

int64_t room_for_adapters(const EnginePlan& plan, int rank) {
  const RankPlan& own = plan.ranks[rank];
  return plan.available_bytes - own.weight_bytes - own.scratch_bytes - cache_bytes(plan, own);
}

int threads_per_rank(const EngineOptions& options, int ranks) {
  return options.threads.value_or(std::max(1, allowed_cpus() / ranks));
}

}  // namespace lockstep::worker
