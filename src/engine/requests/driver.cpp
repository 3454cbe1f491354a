#include "engine/requests/driver.h"

namespace lockstep::engine {
namespace {

int replicas_to_drive(const EngineOptions& options) {
  if (!options.rendezvous) return options.data_parallel_size;
  const bool leads = options.data_parallel_size > 1 || options.rendezvous->process == 0;
  return leads ? 1 : 0;
}

// Nothing where moving cannot pay. Replicas that share experts wait for each other in every step,
// and those that share a device take turns on it.
std::optional<sched::StepCosts> costs_for_moving(const EngineOptions& options,
                                                 const EnginePlan& plan, bool shares_experts) {
  // About the rows whose products take as long as reading the weights does.
  constexpr int kFreeRowsOfCpu = 16;
  constexpr int kFreeRowsOfGpu = 128;
  if (!options.move_samples || !plan.keeps_same_bits) return std::nullopt;
  if (shares_experts || plan.ranks_per_device > 1) return std::nullopt;
  RankPlan sum;
  for (const RankPlan& rank : std::span(plan.ranks).first(options.replica_size())) {
    sum.query_heads += rank.query_heads;
    sum.kv_heads += rank.kv_heads;

    sum.kv_bytes_per_token += rank.kv_bytes_per_token;
  }
  // Not the plan's bytes: a replica reads all of the weights, also if others share its copy.
  const int plain_bytes = plan.dtype == "float32" ? 4 : 2;
  const int64_t weight_bytes = plan.parameters * (plan.quantization == "none" ? plain_bytes : 1);
  // The stages of a pipeline work on different samples at once.
  const double stages = options.pipeline_parallel_size;
  return sched::StepCosts{
      .free_rows = stages * (plan.platform == "cpu" ? kFreeRowsOfCpu : kFreeRowsOfGpu),
      .kv_token = static_cast<double>(sum.kv_bytes_per_token) / weight_bytes / stages,
      .heads_per_kv = sum.query_heads / std::max(sum.kv_heads, 1)};
}

}  // namespace

Driver::Driver(const EngineOptions& options, worker::TokenizerSource tokenizer)
    : has_rendezvous_(options.rendezvous.has_value()) {
  port_.commands.resize(replicas_to_drive(options));
  port_.tokenizer = std::move(tokenizer);
  try {
    start_job(options);
    const int64_t cached_tokens = options.enable_prefix_caching ? plan_.kv_cache_tokens : 0;
    dispatcher_.emplace(
        port_, ReplicaRouter::Room{plan_.max_running_samples, plan_.kv_cache_tokens, cached_tokens},
        costs_for_moving(options, plan_, port_.shares_experts));
    delivery_thread_ = std::jthread(
        [this] { dispatcher_->deliver_reports([this] { return job_->explain_failure(); }); });
  } catch (...) {
    close_commands();  // Otherwise the rank waits for commands while we wait for its end.
    throw;
  }
}

void Driver::start_job(const EngineOptions& options) {
  job_.emplace(options, [this](const std::string& /*cause*/) {
    port_.reports.close();
    close_commands();
  });
  if (const int rank = job_->world().rank(); options.external_launcher && rank != 0) {
    fail<InvalidArgument>(
        "this launched process has rank {}; only the first constructs the Engine, and the others "
        "call follow_engine()",
        rank);
  }
  std::promise<EnginePlan> started;
  std::future<EnginePlan> plan = started.get_future();
  rank_life_ =
      std::async(std::launch::async, &Driver::host_rank, this, options, std::move(started));
  plan_ = plan.get();
}

void Driver::host_rank(const EngineOptions& options, std::promise<EnginePlan> started) {
  bool has_started = false;
  port_.on_ready = [&](const EnginePlan& plan) {
    started.set_value(plan);
    has_started = true;
  };
  try {
    job_->run_own_rank(options, &port_);
  } catch (...) {
    // Later failures reach the callers through the world.
    if (!has_started) started.set_exception(std::current_exception());
  }
  port_.reports.close();
  port_.caller.outcomes.close();
}

void Driver::poll_while_waiting_for_replicas(std::function<void()> poll) {
  if (!has_rendezvous_ || !port_.shares_experts) return;
  const auto fail_job = [this] {
    const std::lock_guard lock(job_mutex_);
    if (!job_) return;
    comm::World& world = job_->world();
    world.fail(world.describe(world.rank()) + " was interrupted in a call that all replicas make");
  };
  port_.peer_wait = {std::move(poll), fail_job};
}

std::exception_ptr Driver::shutdown() {
  dispatcher_->check_not_delivering();
  std::exception_ptr interruption;
  std::call_once(shut_down_, [&] {
    dispatcher_->close();
    close_commands();
    // A rank that follows must not wait for its leader, whose process may be waiting for ours.
    if (port_.commands.empty()) job_->world().close();
    interruption = port_.peer_wait.until([this] {
      return rank_life_.wait_for(PeerWait::kPollInterval) == std::future_status::ready;
    });
    rank_life_.get();
    delivery_thread_.join();
    const std::lock_guard lock(job_mutex_);
    job_.reset();
  });
  return interruption;
}

void Driver::close_commands() {
  for (Mailbox<worker::Command>& commands : port_.commands) commands.close();
  port_.caller.calls.close();
}

}  // namespace lockstep::engine
