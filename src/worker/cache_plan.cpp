#include "worker/cache_plan.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "sched/cache.h"
#include "worker/step/model_share.h"

namespace lockstep::worker {
namespace {

// By default the cache leaves half of the free memory to others, such as a trainer.
constexpr int64_t kDefaultKvDivisor = 2;
// On a platform that commits at the start. The rest is for adapters, collectives and the driver.
constexpr double kDefaultUtilization = 0.9;

std::string gibibytes(double bytes) { return fmt::format("{:.2f} GiB", bytes / (1 << 30)); }

bool has_only_windows(const EnginePlan& plan) {
  return plan.sliding_window > 0 && std::ranges::none_of(plan.ranks, &RankPlan::kv_bytes_per_token);
}

// Of the caches whose size does not grow with a sequence's length.
int64_t bounded_bytes(const EnginePlan& plan, const RankPlan& rank) {
  return plan.window_cache_tokens * rank.window_bytes_per_token +
         plan.recurrent_states * rank.state_bytes;
}

// What the caches may take of a rank's memory together.
int64_t room_for_caches(const EnginePlan& plan, const RankPlan& rank, const EngineOptions& options,
                        const PlatformTraits& traits) {
  const bool has_default_share = traits.commits_at_start && !options.kv_cache_tokens;
  const double share =
      options.gpu_memory_utilization.value_or(has_default_share ? kDefaultUtilization : 1);
  return static_cast<int64_t>(share * static_cast<double>(plan.available_bytes)) -
         rank.weight_bytes - rank.adapter_bytes - rank.scratch_bytes;
}

// What they take of that unless they need more.
int64_t usual_room(const EnginePlan& plan, const RankPlan& rank, const EngineOptions& options,
                   const PlatformTraits& traits) {
  const bool fills_share = traits.commits_at_start || options.gpu_memory_utilization;
  return room_for_caches(plan, rank, options, traits) / (fills_share ? 1 : kDefaultKvDivisor);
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
    const int64_t rest = budget - weights - rank.scratch_bytes - bounded_bytes(plan, rank);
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

[[noreturn]] void refuse_cache_size(int64_t tokens, int64_t fitting_blocks) {
  fail<ModelError>(
      "a KV cache of {} tokens does not fit in memory; set kv_cache_tokens to {} at most", tokens,
      advisable_tokens(fitting_blocks));
}

// What the cache has if gpu_memory_utilization leaves room for it.
int64_t wanted_kv_blocks(const EnginePlan& plan, const EngineOptions& options,
                         const PlatformTraits& traits) {
  int64_t fitting = blocks_that_fit<ModelError>(plan, 1);
  if (options.kv_cache_tokens) {
    if (*options.kv_cache_tokens <= fitting * kBlockTokens)
      return ceil_div(*options.kv_cache_tokens, kBlockTokens);
    refuse_cache_size(*options.kv_cache_tokens, fitting);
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
  int64_t usual = fitting;
  for (const RankPlan& rank : plan.ranks) {
    const int64_t rest = usual_room(plan, rank, options, traits) - bounded_bytes(plan, rank);
    if (rank.kv_bytes_per_token > 0)
      usual = std::min(usual, rest / rank.kv_bytes_per_token / kBlockTokens);
  }
  if (has_only_windows(plan)) {
    // The full pool takes no memory, so it says how many tokens the windows stand for.
    usual = longest * plan.window_cache_tokens / kBlockTokens /
            sched::blocks_in_window(plan.sliding_window);
  }
  return std::clamp(usual, longest, options.max_num_seqs * longest);
}

int64_t resolve_kv_blocks(const EnginePlan& plan, const EngineOptions& options,
                          const PlatformTraits& traits) {
  const int64_t wanted = wanted_kv_blocks(plan, options, traits);
  if (!options.gpu_memory_utilization) return wanted;
  return std::min(wanted, blocks_that_fit<InvalidArgument>(plan, *options.gpu_memory_utilization));
}

// The pool of windows or of states gets what it wants, up to half of the caches' room. The best
// division depends on the sequences' lengths, and this one serves at least half as many of any.
int64_t size_bounded_pool(const EnginePlan& plan, const EngineOptions& options,
                          const PlatformTraits& traits, int64_t RankPlan::* bytes, int64_t wanted) {
  for (const RankPlan& rank : plan.ranks) {
    const int64_t own = rank.*bytes;
    const int64_t full = rank.kv_bytes_per_token;
    if (own == 0) continue;
    // Even half would be too much for windows that are cheaper than the full layers' same tokens.
    const int64_t beside = full > 0 ? std::max(own, full) : 0;
    wanted = std::min(wanted, usual_room(plan, rank, options, traits) / (own + beside));
    const int64_t given = round_up(options.kv_cache_tokens.value_or(0), kBlockTokens) * full;
    wanted = std::min(wanted, (room_for_caches(plan, rank, options, traits) - given) / own);
  }
  return wanted;
}

// Each sequence gets as much again, for the prefixes that it leaves in the cache.
int64_t wanted_shares(const EngineOptions& options) {
  return int64_t{options.max_num_seqs} * (options.enable_prefix_caching ? 2 : 1);
}

int64_t size_window_pool(const EnginePlan& plan, const EngineOptions& options,
                         const PlatformTraits& traits) {
  const int64_t one = int64_t{sched::blocks_in_window(plan.sliding_window)} * kBlockTokens;
  const int64_t wanted =
      wanted_shares(options) * one + round_up(step_tokens(options, traits), kBlockTokens);
  const int64_t most =
      std::min(wanted, round_up(options.kv_cache_tokens.value_or(wanted), kBlockTokens));
  if (options.kv_cache_tokens && has_only_windows(plan)) {
    int64_t fitting = most;
    for (const RankPlan& rank : plan.ranks) {
      if (rank.window_bytes_per_token > 0)
        fitting = std::min(
            fitting, room_for_caches(plan, rank, options, traits) / rank.window_bytes_per_token);
    }
    const bool has_share = options.gpu_memory_utilization.has_value();
    if (0 < fitting && fitting < most && !has_share)
      refuse_cache_size(*options.kv_cache_tokens, fitting / kBlockTokens);
    if (fitting == most) return most;
  }
  const int64_t tokens =
      size_bounded_pool(plan, options, traits, &RankPlan::window_bytes_per_token, most);
  return std::min(std::max(tokens / kBlockTokens * kBlockTokens, one), most);
}

// A running sequence holds a block at least, so a given KV cache has no use for more states.
int size_state_pool(const EnginePlan& plan, const EngineOptions& options,
                    const PlatformTraits& traits) {
  int64_t wanted = wanted_shares(options);
  if (options.kv_cache_tokens)
    wanted = std::min(wanted, ceil_div(*options.kv_cache_tokens, kBlockTokens));
  const int64_t states = size_bounded_pool(plan, options, traits, &RankPlan::state_bytes, wanted);
  return static_cast<int>(std::max<int64_t>(states, 1));
}

}  // namespace

void size_caches(EnginePlan& plan, const EngineOptions& options, const PlatformTraits& traits) {
  plan.window_cache_tokens = plan.recurrent_states = 0;
  plan.max_running_samples = options.max_num_seqs;
  if (plan.sliding_window > 0) plan.window_cache_tokens = size_window_pool(plan, options, traits);
  if (std::ranges::any_of(plan.ranks, &RankPlan::state_bytes)) {
    plan.recurrent_states = size_state_pool(plan, options, traits);
    plan.max_running_samples = std::min(options.max_num_seqs, plan.recurrent_states);
  }
  plan.kv_cache_tokens = resolve_kv_blocks(plan, options, traits) * kBlockTokens;
  plan.window_cache_tokens = std::min(plan.window_cache_tokens, plan.kv_cache_tokens);
}

int64_t cache_bytes(const EnginePlan& plan, const RankPlan& rank) {
  return plan.kv_cache_tokens * rank.kv_bytes_per_token + bounded_bytes(plan, rank);
}

// Unless the cache's size is settled, prefixes that nobody uses add little to the memory.
int spare_blocks(const EnginePlan& plan, const EngineOptions& options, const PlatformTraits& traits,
                 int weight_sharers) {
  constexpr int64_t kSpareBytes = 16 << 20;
  int64_t blocks = plan.kv_cache_tokens / kBlockTokens;
  const bool is_sized =
      options.kv_cache_tokens || options.gpu_memory_utilization || traits.commits_at_start;
  for (const RankPlan& rank : plan.ranks) {
    const int64_t block_bytes =
        (rank.kv_bytes_per_token + rank.window_bytes_per_token) * kBlockTokens;
    if (!is_sized && block_bytes > 0)
      blocks =
          std::min(blocks, (kSpareBytes + rank.weight_bytes * weight_sharers / 20) / block_bytes);
  }
  return static_cast<int>(blocks);
}

}  // namespace lockstep::worker
