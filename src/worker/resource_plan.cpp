#include "worker/resource_plan.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/host.h"
#include "worker/model_share.h"

namespace lockstep::worker {
namespace {

// By default the cache leaves half of the free memory to others, such as a trainer.
constexpr int64_t kDefaultKvDivisor = 2;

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

RankPlan plan_rank(const ModelShare& share, const Platform& platform, bool eager) {
  RankPlan plan{.weight_bytes = static_cast<int64_t>(share.weights().bytes()),
                .kv_bytes_per_token = static_cast<int64_t>(share.kv_block_bytes() / kBlockTokens)};
  for (const layers::ExpertSlots& layer : share.expert_slots())
    plan.expert_bytes += layer.slots.own.size() * static_cast<int64_t>(layer.slot_bytes);
  plan.scratch_bytes = share.hidden_bytes() + scratch_for_images(share, platform, eager);
  for (const Role role : share.roles()) {
    const Program body = share.record_body(role);
    plan.scratch_bytes += platform.scratch_bytes(body, eager) +
                          platform.scratch_bytes(share.record_head(role, op::Sample()), eager);
    count_heads(body, plan);
  }
  return plan;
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
  const int length = options.max_model_len.value_or(spec.max_positions);
  if (length > spec.max_positions) {
    fail<InvalidArgument>("max_model_len is {}, but the model's max_position_embeddings is {}",
                          length, spec.max_positions);
  }
  return length;
}

// How many KV blocks fit beside the weights and the scratch memory, on every rank.
int64_t blocks_that_fit(const EnginePlan& plan, int64_t available_bytes) {
  int64_t blocks = std::numeric_limits<int32_t>::max();
  for (const RankPlan& rank : plan.ranks) {
    const int64_t block_bytes = rank.kv_bytes_per_token * kBlockTokens;
    const int64_t rest = available_bytes - rank.weight_bytes - rank.scratch_bytes;
    if (rest < block_bytes) {
      fail<ModelError>(
          "the model does not fit in memory: in {} a rank needs {} for weights, {} for activations "
          "(see max_num_batched_tokens) and a KV cache, but has {} available",
          plan.dtype, gibibytes(rank.weight_bytes), gibibytes(rank.scratch_bytes),
          gibibytes(available_bytes));
    }
    if (block_bytes > 0) blocks = std::min(blocks, rest / block_bytes);
  }
  return blocks;
}

int64_t resolve_kv_blocks(const EnginePlan& plan, const EngineOptions& options, int64_t fitting) {
  if (!options.kv_cache_tokens) {
    // With less, the free memory would decide which requests are refused.
    const int64_t longest = ceil_div(plan.max_model_len, kBlockTokens);
    if (longest > fitting) {
      fail<ModelError>(
          "the KV of {} tokens does not fit in memory; set max_model_len to {} at most",
          plan.max_model_len, fitting * kBlockTokens);
    }
    return std::clamp(fitting / kDefaultKvDivisor, longest, options.max_num_seqs * longest);
  }
  if (*options.kv_cache_tokens > fitting * kBlockTokens) {
    fail<ModelError>(
        "a KV cache of {} tokens does not fit in memory; kv_cache_tokens can be {} at most",
        *options.kv_cache_tokens, fitting * kBlockTokens);
  }
  return ceil_div(*options.kv_cache_tokens, kBlockTokens);
}

}  // namespace

EnginePlan plan_memory(const models::ModelSpec& spec, const EngineOptions& options,
                       const Platform& platform, int64_t available_bytes) {
  check_options_apply(spec, options);
  EnginePlan plan{.model_path = options.model,
                  .architecture = spec.architecture,
                  .dtype = std::string(to_string(weights::Precision(options).compute)),
                  .keeps_same_bits = platform.traits().keeps_same_bits,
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
    const ModelShare share(spec, options, rank, platform);
    plan.parameters = share.weights().parameters();
    plan.ranks.push_back(plan_rank(share, platform, options.enforce_eager));
  }
  plan.kv_cache_tokens =
      resolve_kv_blocks(plan, options, blocks_that_fit(plan, available_bytes)) * kBlockTokens;
  return plan;
}

int threads_per_rank(const EngineOptions& options, int ranks) {
  return options.threads.value_or(std::max(1, allowed_cpus() / ranks));
}

}  // namespace lockstep::worker
