#include "engine/driver.h"

#include "base/log.h"

namespace lockstep::engine {

Driver::Driver(const EngineOptions& options, worker::TokenizerSource tokenizer)
    : replica_stats_(options.data_parallel_size) {
  port_.commands.resize(options.data_parallel_size);
  port_.tokenizer = std::move(tokenizer);
  try {
    start_job(options);
    const Router::Room room{options.max_num_seqs, plan_.kv_cache_tokens};
    router_.emplace(options.data_parallel_size, room, [this](int replica, worker::Command command) {
      port_.commands[replica].push(std::move(command));
    });
    delivery_thread_ = std::jthread([this] { deliver_reports(); });
    delivery_thread_id_ = delivery_thread_.get_id();
  } catch (...) {
    close_commands();  // Or rank 0 would wait for them, and we for it.
    throw;
  }
}

void Driver::start_job(const EngineOptions& options) {
  job_.emplace(options, [this](const std::string& /*cause*/) {
    port_.reports.close();
    close_commands();
  });
  if (const int rank = job_->world().rank(); rank != 0) {
    fail<InvalidArgument>(
        "this launched process has rank {}; only the first constructs the Engine, and the others "
        "call follow_engine()",
        rank);
  }
  std::promise<EnginePlan> started;
  std::future<EnginePlan> plan = started.get_future();
  rank_thread_ = std::jthread(&Driver::host_first_rank, this, options, std::move(started));
  plan_ = plan.get();
}

void Driver::host_first_rank(const EngineOptions& options, std::promise<EnginePlan> started) {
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
}

RequestId Driver::submit(worker::Submit request, OutputCallback on_output) {
  const std::lock_guard lock(mutex_);
  if (end_) throw EngineError(*end_);
  const RequestId id = request.id = ++last_id_;
  callbacks_.emplace(id, std::move(on_output));
  router_->submit(std::move(request));
  return id;
}

void Driver::abort(RequestId id) {
  const std::lock_guard lock(mutex_);
  router_->abort(id);
}

EngineStats Driver::stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats total{.requests_per_replica = router_->requests_per_replica()};
  for (const EngineStats& replica : replica_stats_) {
    for (const auto counter : worker::kCounters) total.*counter += replica.*counter;
  }
  return total;
}

void Driver::check_health() const {
  const std::lock_guard lock(mutex_);
  if (end_) throw EngineError(*end_);
}

void Driver::shutdown() {
  if (std::this_thread::get_id() == delivery_thread_id_) {
    fail<InvalidArgument>("an output callback cannot shut its engine down");
  }
  std::call_once(shut_down_, [this] {
    {
      const std::lock_guard lock(mutex_);
      if (!end_) end_ = "the engine has been shut down";
      router_->send_all_waiting();
    }
    close_commands();
    rank_thread_.join();
    delivery_thread_.join();
    job_.reset();
    delivery_thread_id_ = std::thread::id();  // The system may reuse it.
  });
}

void Driver::close_commands() {
  for (Mailbox<worker::Command>& commands : port_.commands) commands.close();
}

void Driver::deliver_reports() {
  while (std::optional<worker::Report> report = port_.reports.pop()) {
    {
      const std::lock_guard lock(mutex_);
      replica_stats_[report->replica] = report->stats;
      router_->take_report(*report);
    }
    for (RequestOutput& output : report->outputs) deliver(std::move(output));
  }
  fail_remaining_requests();
}

void Driver::deliver(RequestOutput output) {
  // Only this thread removes callbacks, so the reference stays valid outside the lock.
  std::unique_lock lock(mutex_);
  const RequestId id = output.id;
  const OutputCallback& callback = callbacks_.at(id);
  const auto owned = output.status == RequestStatus::kRunning ? decltype(callbacks_)::node_type()
                                                              : callbacks_.extract(id);
  lock.unlock();
  try {
    callback(std::move(output));
  } catch (const std::exception& error) {
    log::error("the output callback of request {} threw: {}", id, error.what());
  }
}

void Driver::fail_remaining_requests() {
  const std::optional<std::string> failure = job_->explain_failure();
  std::unique_lock lock(mutex_);
  if (failure || !end_) end_ = "the engine failed: " + failure.value_or("its first rank has ended");
  const std::string cause = *end_;
  std::vector<RequestId> ids;
  ids.reserve(callbacks_.size());
  for (const auto& [id, callback] : callbacks_) ids.push_back(id);
  lock.unlock();
  for (const RequestId id : ids)
    deliver({.id = id, .status = RequestStatus::kEngineFailed, .error = cause});
}

}  // namespace lockstep::engine
