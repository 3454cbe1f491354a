#pragma once

#include <chrono>
#include <deque>
#include <exception>
#include <functional>

#include "lockstep/comm/world.h"
#include "worker/rank.h"

namespace lockstep::engine {

/// A wait for replicas in other processes has no deadline, so the caller can break it off by
/// throwing from `poll`, as Python does on Ctrl-C. The replicas would then be out of step, so an
/// interruption fails the job.
struct PeerWait {
  static constexpr std::chrono::milliseconds kPollInterval{50};

  /// Repeats `has_ended`, which waits for an interval at most, until it holds. Returns what `poll`
  /// threw, if anything.
  std::exception_ptr until(const std::function<bool()>& has_ended) const {
    std::exception_ptr interruption;
    while (!has_ended()) {
      try {
        if (poll && !interruption) poll();
      } catch (...) {
        interruption = std::current_exception();
        fail_job();
      }
    }
    return interruption;
  }

  std::function<void()> poll;
  std::function<void()> fail_job;
};

/// How a driver reaches the rank in its process, and through that the leaders of its replicas.
struct DriverPort {
  std::deque<Mailbox<worker::Command>> commands;  ///< One for each replica; none unless it leads.
  Mailbox<worker::Report> reports;
  worker::CallerPort caller;
  worker::TokenizerSource tokenizer;
  EngineStats first_stats;      ///< Set before on_ready, so that no reader finds the lists missing.
  bool shares_experts = false;  ///< Set before on_ready too.
  std::function<void(const EnginePlan&)> on_ready;
  PeerWait peer_wait;
};

/// The life of one rank in a connected world, until the driver closes its commands. A rank has a
/// port if its process has an Engine. Throws InvalidArgument or ModelError on all ranks if the
/// engine cannot start, and CommError if the job fails.
void run_rank(comm::World& world, const EngineOptions& options, DriverPort* port = nullptr);

}  // namespace lockstep::engine
