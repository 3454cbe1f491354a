#include "worker/rank.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "base/host.h"
#include "weights/inspection.h"
#include "worker/agreement.h"
#include "worker/resource_plan.h"

namespace lockstep::worker {
namespace {

// What a rank tells the others before any of them takes memory.
struct Introduction {
  std::map<std::string, std::string> settings;  // Must be equal: launched ranks have their own.
  std::vector<std::string> kernel_sets;
  int64_t available_memory = 0;
};

void wire_fields(auto& a, Introduction& m) { a(m.settings, m.kernel_sets, m.available_memory); }

std::map<std::string, std::string> shared_settings(const EngineOptions& options,
                                                   const models::ModelSpec& spec) {
  return {{"the hash of config.json", fmt::format("{:x}", spec.config_hash)},
          {"eos_token_id", fmt::format("{}", fmt::join(spec.eos_token_ids, ", "))},
          {"dtype", std::string(to_string(weights::parse_compute_dtype(options.dtype)))},
          {"load_format", options.load_format == LoadFormat::kDummy ? "dummy" : "auto"},
          {"logprobs_mode", std::to_string(static_cast<int>(options.logprobs_mode))},
          {"tensor_parallel_size", std::to_string(options.tensor_parallel_size)},
          {"max_model_len", std::to_string(options.max_model_len.value_or(spec.max_positions))},
          {"max_num_seqs", std::to_string(options.max_num_seqs)},
          {"max_num_batched_tokens", std::to_string(options.max_num_batched_tokens)},
          {"kv_cache_tokens",
           options.kv_cache_tokens ? std::to_string(*options.kv_cache_tokens) : "unset"},
          {"platform", options.platform},
          {"backend", options.backend}};
}

void check_settings(const std::vector<Introduction>& ranks) {
  for (size_t rank = 1; rank < ranks.size(); ++rank) {
    for (const auto& [name, value] : ranks[0].settings) {
      const std::string& other = ranks[rank].settings.at(name);
      if (other == value) continue;
      fail<InvalidArgument>("the ranks disagree: {} is {} on rank 0 and {} on rank {}", name, value,
                            other, rank);
    }
  }
}

std::string best_common_kernel_set(const std::vector<Introduction>& ranks) {
  std::vector<std::string> common = ranks[0].kernel_sets;
  for (const Introduction& rank : ranks) {
    std::erase_if(common,
                  [&](const auto& name) { return !std::ranges::count(rank.kernel_sets, name); });
  }
  if (common.empty()) fail<InvalidArgument>("the ranks have no kernel set in common");
  return common.back();
}

comm::Group group_of_everyone(comm::World& world) {
  std::vector<int> ranks(world.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return {world, ranks, "engine"};
}

}  // namespace

Rank::Rank(comm::World& world, EngineOptions options, const PlatformFactory& make_platform,
           const TokenizerSource& get_tokenizer, CallerPort* caller)
    : world_(world),
      options_(std::move(options)),
      mesh_(options_.data_parallel_size, options_.tensor_parallel_size),
      everyone_(group_of_everyone(world)) {
  run_together(everyone_, [&] { spec_ = models::read_model_spec(options_.model); });
  const PlatformOptions platform_options = share_host();
  run_together(everyone_, [&] { platform_ = make_platform(platform_options); });
  agree_on_plan();
  plan_.threads = platform_options.threads;
  make_tp_group(platform_options.local_rank);

  // With a rendezvous each replica has a driver of its own.
  comm::Group& peers = options_.rendezvous ? tp_->host_group() : everyone_;
  const auto poll = [&world] {
    if (const auto cause = world.failure()) throw CommError(*cause);
  };
  runner_.emplace(spec_, options_, plan_, *platform_, *tp_);
  weights_.emplace(*platform_, runner_->weight_memory(), runner_->weight_table(),
                   weights::parse_compute_dtype(options_.dtype), peers, poll);
  controller_.emplace(*runner_, *weights_, *tp_, peers, caller);
  run_together(everyone_, [&] {
    weights_->load(options_);
    if (is_leader()) tokenizer_ = get_tokenizer();
  });
}

void Rank::refuse(comm::World& world, const Refusal& refusal) {
  comm::Group everyone = group_of_everyone(world);
  first_refusal(everyone, refusal)->raise();  // The constructor's first agreement.
}

void Rank::make_tp_group(int local_rank) {
  const auto create_backend = [this](const BackendRequest& request) {
    return platform_->create_backend(request);
  };
  tp_.emplace(world_, mesh_.tp_groups(),
              comm::CoordinatorOptions{
                  .name = "tp",
                  .local_rank = local_rank,
                  .device = {.backend = options_.backend, .create_backend = create_backend},
                  .use_message_queue = true});
}

// A launcher may have bound each rank to CPUs of its own; only those bound alike share theirs.
PlatformOptions Rank::share_host() {
  const std::vector<uint64_t> affinities = all_gather_value(everyone_, affinity_hash());
  const std::vector<int> local = world_.local_ranks();
  const auto sharers = std::ranges::count_if(
      local, [&](int rank) { return affinities[rank] == affinities[world_.rank()]; });
  return {.name = options_.platform,
          .threads = threads_per_rank(options_, static_cast<int>(sharers)),
          .local_rank = static_cast<int>(std::ranges::find(local, world_.rank()) - local.begin()),
          .local_size = static_cast<int>(local.size())};
}

void Rank::agree_on_plan() {
  const Introduction own{shared_settings(options_, spec_), platform_->kernel_sets(),
                         static_cast<int64_t>(platform_->available_memory())};
  const std::vector<Introduction> ranks = all_gather_value(everyone_, own);
  check_settings(ranks);
  const std::string kernel_set = best_common_kernel_set(ranks);
  platform_->use_kernel_set(kernel_set);
  const int64_t memory =
      std::ranges::min(ranks, {}, &Introduction::available_memory).available_memory;
  plan_ = plan_memory(spec_, options_, *platform_, memory);
  plan_.kernel_set = kernel_set;
}

sched::Scheduler::Limits Rank::scheduler_limits() const {
  const auto blocks = static_cast<int>(plan_.kv_cache_tokens / kBlockTokens);
  // Unless the user has sized the cache, prefixes that nobody uses add little to the memory.
  constexpr int64_t kSpareBytes = 16 << 20;
  const RankPlan& rank = plan_.ranks.front();
  const int64_t spare =
      (kSpareBytes + rank.weight_bytes / 20) / (rank.kv_bytes_per_token * kBlockTokens);
  return {.max_sequences = options_.max_num_seqs,
          .max_tokens = options_.max_num_batched_tokens,
          .blocks = blocks,
          .spare_blocks = options_.kv_cache_tokens
                              ? blocks
                              : static_cast<int>(std::min<int64_t>(spare, blocks)),
          .prefix_caching = options_.enable_prefix_caching};
}

void Rank::lead(Mailbox<Command>& commands, std::function<void(Report)> report) {
  const auto run_step = [this](const sched::StepPlan& plan, const ProcessLogits& process) {
    if (tp_->size() > 1) tp_->queue().write(wire::encode(Order(plan)));
    return runner_->run(plan, process);
  };
  const auto run_control = [this](const Control& control) {
    if (tp_->size() > 1) tp_->queue().write(wire::encode(Order(control)));
    return controller_->execute(control);
  };
  Replica({.index = options_.rendezvous ? 0 : mesh_.dp_rank(world_.rank()),
           .limits = scheduler_limits(),
           .rules = {spec_.vocab_size, spec_.eos_token_ids, options_.logprobs_mode},
           .max_model_len = plan_.max_model_len,
           .tokenizer = tokenizer_,
           .run_step = run_step,
           .run_control = run_control,
           .report = std::move(report)})
      .serve(commands);
  tp_->queue().close();
}

void Rank::follow() {
  while (const std::optional<std::string> message = tp_->queue().read()) {
    const auto order = wire::decode<Order>(*message);
    if (const auto* plan = std::get_if<sched::StepPlan>(&order)) {
      runner_->run(*plan);
    } else {
      controller_->execute(std::get<Control>(order));
    }
  }
}

}  // namespace lockstep::worker
