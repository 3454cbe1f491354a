#pragma once

#include <future>
#include <mutex>
#include <thread>

#include "engine/processes/local_job.h"
#include "engine/requests/dispatcher.h"

namespace lockstep::engine {

/// Starts and ends this process's part of a job: its workers, its own rank on one thread, and the
/// delivery of outputs on another.
class Driver {
 public:
  /// Returns once all ranks are ready. The options have been resolved.
  Driver(const EngineOptions& options, worker::TokenizerSource tokenizer);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  ~Driver() { shutdown(); }

  const EnginePlan& plan() const { return plan_; }
  Dispatcher& dispatcher() { return *dispatcher_; }
  void poll_while_waiting_for_replicas(std::function<void()> poll);
  /// Returns what that poll threw, if anything.
  std::exception_ptr shutdown();

 private:
  void start_job(const EngineOptions& options);
  void host_rank(const EngineOptions& options, std::promise<EnginePlan> started);
  void close_commands();

  const bool has_rendezvous_;
  DriverPort port_;
  std::mutex job_mutex_;  // One thread may be interrupted while another shuts down.
  std::optional<LocalJob> job_;
  EnginePlan plan_;
  std::optional<Dispatcher> dispatcher_;
  std::once_flag shut_down_;
  std::future<void> rank_life_;
  std::jthread delivery_thread_;
};

}  // namespace lockstep::engine
