#pragma once

#include <atomic>
#include <future>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "engine/local_job.h"
#include "engine/rank_life.h"
#include "engine/router.h"
#include "lockstep/engine.h"

namespace lockstep::engine {

/// Starts the job with rank 0 on a thread, routes requests to the replicas, and delivers their
/// outputs from a second thread. Every request that it takes gets a last output.
class Driver {
 public:
  /// Returns once all ranks are ready. The options have been resolved.
  Driver(const EngineOptions& options, worker::TokenizerSource tokenizer);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  ~Driver() { shutdown(); }

  const EnginePlan& plan() const { return plan_; }
  RequestId submit(worker::Submit request, OutputCallback on_output);
  void abort(RequestId id);
  EngineStats stats() const;
  void check_health() const;
  void shutdown();

 private:
  void start_job(const EngineOptions& options);
  void host_first_rank(const EngineOptions& options, std::promise<EnginePlan> started);
  void close_commands();
  void deliver_reports();
  void deliver(RequestOutput output);
  void fail_remaining_requests();

  DriverPort port_;
  std::optional<LocalJob> job_;
  EnginePlan plan_;

  mutable std::mutex mutex_;
  std::optional<Router> router_;
  std::unordered_map<RequestId, OutputCallback> callbacks_;
  std::vector<EngineStats> replica_stats_;
  RequestId last_id_ = 0;
  std::optional<std::string> end_;  // Why no more requests are taken.

  std::once_flag shut_down_;
  std::jthread rank_thread_;
  std::jthread delivery_thread_;
  std::atomic<std::thread::id> delivery_thread_id_;
};

}  // namespace lockstep::engine
