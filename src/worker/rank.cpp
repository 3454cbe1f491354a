#include "worker/rank.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "base/os/host.h"
#include "base/os/log.h"
#include "fields/engine_options.h"
#include "fields/json_value.h"
#include "text/chat/chat_template.h"
#include "text/chat/wall_time.h"
#include "text/tokenizer/eos_token.h"
#include "worker/cache_plan.h"
#include "worker/peers/agreement.h"

namespace lockstep::worker {
namespace {

// What a rank tells the others before any of them takes memory.
struct Introduction {
  std::map<std::string, std::string> settings;  // Must be equal: launched ranks have their own.
  std::vector<std::string> kernel_sets;
};

int default_drafts(SpeculativeMethod method) {
  if (method == SpeculativeMethod::kAuto) return 8;
  // A looked-up draft is free but for its row, while each predicted one takes a pass.
  return method == SpeculativeMethod::kNgram ? 3 : 1;
}

// `auto` judges drafts by the time of a step, which says little if steps overlap or wait for other
// replicas. Nor may that time choose the batch where the batch changes the bits.
Drafter::Config drafting_config(const EngineOptions& options, const EnginePlan& plan,
                                const sched::Limits& limits, bool shares_experts) {
  const SpeculativeMethod method = options.speculative_method;
  const bool suits_auto = limits.steps_in_flight() == 1 && !shares_experts &&
                          plan.keeps_same_bits && limits.states == 0;
  if (method == SpeculativeMethod::kAuto && !suits_auto) return {};
  return {method, options.num_speculative_tokens.value_or(default_drafts(method))};
}

std::string setting_text(const Json& value) {
  if (value.is_null()) return "unset";
  return value.is_string() ? value.as_string() : value.dump();
}

std::map<std::string, std::string> shared_settings(EngineOptions options,
                                                   const models::ModelSpec& spec) {
  // For these, different values may mean the same.
  options.dtype = to_string(weights::Precision(options).compute);
  options.max_model_len = options.max_model_len.value_or(spec.positions);
  options.trace = options.trace.empty() ? "off" : "on";

  std::map<std::string, std::string> settings;
  fields::for_each_row(fields::kEngineOptions, options, [&](const auto& row, const auto& value) {
    if (row.ranks_must_agree) settings.emplace(row.name, setting_text(fields::json_value(value)));
  });
  return settings;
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

// The ranks on this one's device, itself included.
int count_sharers(comm::Group& everyone, const Platform& platform) {
  const auto devices = all_gather_value(everyone, platform.traits().device_id);
  const std::string& own = devices[everyone.rank()];
  std::vector<int> sharers;
  for (int rank = 0; rank < everyone.size(); ++rank) {
    if (rank == everyone.rank() || (!own.empty() && devices[rank] == own)) sharers.push_back(rank);
  }
  if (sharers.size() > 1 && sharers.front() == everyone.rank())
    log::info("ranks {} share the device {}, and divide its memory", fmt::join(sharers, ", "), own);
  return static_cast<int>(sharers.size());
}

// Replicas that take their own requests render their own chats, and their clocks and zones differ.
std::string agree_on_chat_time(comm::Group& everyone, const std::string& given) {
  require_same(everyone, given.empty() ? std::nullopt : std::optional(given),
               "disagree on chat_template_time");
  const std::string chosen = std::ranges::max(all_gather_value(everyone, given));
  return all_gather_value(everyone, chosen.empty() ? text::WallTime::now().to_string() : chosen)[0];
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
      mesh_(options_.data_parallel_size, options_.tensor_parallel_size, /*etp=*/1,
            options_.pipeline_parallel_size),
      everyone_(group_of_everyone(world)) {
  run_together(everyone_, [&] {
    folder_.emplace(options_);
    spec_ = models::read_model_spec(options_.model, options_.hf_overrides);
    if (spec_.vision) image_processor_ = image::Processor::load_if_present(options_.model);
    if (image_processor_)
      image_processor_->check_fits(spec_.vision->tile_size, spec_.vision->tokens());
  });
  if (!spec_.unknown_keys.empty() && world_.rank() == 0) {
    log::warning("config.json has keys that neither Lockstep nor transformers knows: {}",
                 fmt::join(spec_.unknown_keys, ", "));
  }
  const PlatformOptions platform_options = share_host();
  run_together(everyone_, [&] { platform_ = make_platform(platform_options); });
  agree_on_plan(agree_on_adapters(caller != nullptr));
  plan_.threads = platform_options.threads;
  if (!plan_.keeps_same_bits && world_.rank() == 0) {
    log::info("the platform {} does not keep the same bits: outputs vary with the batch and layout",
              options_.platform);
  }
  if (plan_.max_running_samples < options_.max_num_seqs && world_.rank() == 0) {
    log::info("the caches have room for the recurrent state of {} samples, so no more run at once",
              plan_.max_running_samples);
  }
  groups_.emplace(world_, everyone_, options_, spec_.uses_experts(options_), *platform_,
                  platform_options.local_rank);

  const WeightStore::Groups groups{.peers = shares_experts() ? everyone_ : driven(),
                                   .holders = shares_experts() ? everyone_ : groups_->replica(),
                                   .replica_size = options_.replica_size(),
                                   .device = groups_->device_options(),
                                   .host = world_.local_ranks().front()};
  const auto poll = [&world] {
    if (const auto cause = world.failure()) throw CommError(*cause);
  };
  run_together(everyone_, [&] {
    runner_.emplace(spec_, options_, plan_, *platform_, *groups_, image_processor());
  });
  plan_.parameters = runner_->weight_table().parameters();
  sharing_->back(*platform_, runner_->weight_memory());
  weights_.emplace(*platform_, runner_->weight_memory(), runner_->weight_table(), groups, poll,
                   sharing_->portion());
  adapters_.emplace(*platform_, *runner_, *weights_, groups,
                    room_for_adapters(plan_, world_.rank()));
  controller_.emplace(*runner_, *weights_, *adapters_, driven(), groups.peers, caller);
  if (!options_.trace.empty()) start_trace();
  run_together(everyone_, [&] {
    weights_->load(options_, everyone_);
    if (is_leader()) tokenizer_ = get_tokenizer();
    if (tokenizer_ && options_.follow_saved_tokenizers) add_tokenizer_eos();
    folder_->check_unchanged();
  });
  join_pipeline();
}

void Rank::join_pipeline() {
  stage_.emplace(groups_->tp(), *runner_, *controller_, platform_->traits().runs_ahead);
  if (mesh_.tp_rank(world_.rank()) != 0) return;
  const bool has_stages = options_.pipeline_parallel_size > 1;
  pipeline_.emplace(world_, has_stages ? groups_->pp().ranks() : std::vector{world_.rank()},
                    *stage_);
}

// Some chat fine-tunes of base models name their end of turn nowhere but in the tokenizer.
void Rank::add_tokenizer_eos() {
  const auto eos =
      text::find_eos_token(text::ChatTemplate::load(weights::tokenizer_folder(options_)).info(),
                           *tokenizer_, spec_.vocab_size);
  if (!eos || std::ranges::count(spec_.eos_token_ids, *eos) > 0) return;
  spec_.eos_token_ids.push_back(*eos);
  plan_.tokenizer_eos_id = eos;
}

void Rank::refuse(comm::World& world, const Refusal& refusal) {
  comm::Group everyone = group_of_everyone(world);
  first_refusal(everyone, refusal)->raise();  // The constructor's first agreement.
}

// With a rendezvous each replica has a driver of its own.
comm::Group& Rank::driven() { return options_.rendezvous ? groups_->replica() : everyone_; }

void Rank::start_trace() {
  using Clock = OpProfile::Clock;
  run_together(everyone_, [&] {
    try {
      if (driven().rank() == 0) kTraceFile.write(options_.trace, "");
    } catch (const Error& error) {
      fail<InvalidArgument>("the trace cannot be written: {}", error.what());
    }
  });
  // The ranks of one host share a clock. Those of different hosts agree only through this call.
  const auto times = all_gather_value(everyone_, Clock::now().time_since_epoch().count());
  const Clock::duration origin(times[world_.local_ranks().front()]);
  runner_->profile().start_timeline(Clock::time_point(origin));
}

void Rank::finish_trace() {
  if (options_.trace.empty()) return;
  platform_->synchronize();  // It may not have reported its last ops yet.
  runner_->profile().write_trace(driven(), options_.trace);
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
          .local_size = static_cast<int>(local.size()),
          .device = options_.first_device.value_or(world_.device_index())};
}

// Only a process with an Engine reads adapters.
AdapterConfigs Rank::agree_on_adapters(bool has_engine) {
  AdapterConfigs configs;
  run_together(everyone_, [&] {
    if (has_engine) configs = read_adapter_configs(options_);
  });
  AdapterConfigs all;
  for (AdapterConfigs& some : all_gather_value(everyone_, configs)) all.merge(some);
  return all;
}

void Rank::agree_on_plan(const AdapterConfigs& adapters) {
  Introduction own{shared_settings(options_, spec_), platform_->kernel_sets()};
  for (const auto& [file, hash] : folder_->hashes())
    own.settings["the hash of " + file] = folder_->has(file) ? fmt::format("{:x}", hash) : "none";
  const std::vector<Introduction> ranks = all_gather_value(everyone_, own);
  check_settings(ranks);
  const std::string kernel_set = best_common_kernel_set(ranks);
  run_together(everyone_, [&] { platform_->use_kernel_set(kernel_set); });
  find_weight_sharers();
  const int sharers = count_sharers(everyone_, *platform_);
  const auto memory = static_cast<int64_t>(platform_->available_memory() / sharers);
  plan_ = plan_memory(spec_, options_, adapters, *platform_,
                      std::ranges::min(all_gather_value(everyone_, memory)), sharing_->sharers());
  plan_.ranks_per_device = sharers;
  plan_.kernel_set = kernel_set;
  plan_.chat_template_time = agree_on_chat_time(everyone_, options_.chat_template_time);
}

void Rank::find_weight_sharers() {
  std::optional<WeightSharing::Holding> holding;
  if (can_share_weights(spec_, options_, *platform_))
    holding = {world_.local_ranks().front(), world_.rank() % options_.replica_size()};
  sharing_.emplace(everyone_, holding);
}

sched::Scheduler::Limits Rank::scheduler_limits() const {
  const PlatformTraits traits = platform_->traits();
  const int stages = options_.pipeline_parallel_size;
  return {.max_sequences = plan_.max_running_samples,
          .max_tokens = step_tokens(options_, traits),
          .blocks = static_cast<int>(plan_.kv_cache_tokens / kBlockTokens),
          .spare_blocks = spare_blocks(plan_, options_, traits, sharing_->portion().sharers),
          .prefix_caching = options_.enable_prefix_caching,
          .tile_tokens = spec_.tile_tokens(),
          // Drafts are made from the last step's tokens.
          .runs_ahead = traits.runs_ahead && !options_.always_speculates() && stages == 1,
          .window = plan_.sliding_window,
          .window_blocks = static_cast<int>(plan_.window_cache_tokens / kBlockTokens),
          .states = plan_.recurrent_states,
          .stages = stages};
}

void Rank::add_stats(EngineStats& stats) {
  stats.experts = pipeline_->expert_stats();
  stats.op_times = runner_->profile().times();
}

Replica::Config Rank::replica_config(std::function<void(Report)> report) {
  return {.index = options_.rendezvous ? 0 : mesh_.dp_rank(world_.rank()),
          .limits = scheduler_limits(),
          .rules = {spec_.vocab_size, spec_.eos_token_ids, options_.logprobs_mode},
          .max_model_len = plan_.max_model_len,
          .drafting = drafting_config(options_, plan_, scheduler_limits(), shares_experts()),
          .resets_alone = options_.rendezvous.has_value(),
          .tokenizer = tokenizer_,
          .image_processor = image_processor(),
          .add_rank_stats = [this](EngineStats& stats) { add_stats(stats); },
          .report = std::move(report)};
}

void Rank::lead(Mailbox<Command>& commands, std::function<void(Report)> report) {
  if (shares_experts()) {
    sync_.emplace(world_, mesh_.dp_groups().front(), [&commands] { commands.push(Nudge()); });
  } else {
    sync_.emplace();
  }
  Replica(replica_config(std::move(report)), *pipeline_).serve(commands, *sync_);
  pipeline_->close();
  finish_trace();
}

void Rank::follow() {
  pipeline_ ? pipeline_->serve() : stage_->follow();
  finish_trace();
}

}  // namespace lockstep::worker
