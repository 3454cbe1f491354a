#pragma once

#include <chrono>
#include <exception>
#include <functional>

namespace lockstep::engine {

/// Lets a caller break off a wait for replicas in other processes, which has no deadline. The
/// caller is then out of step with them, so that fails the job.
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

}  // namespace lockstep::engine
