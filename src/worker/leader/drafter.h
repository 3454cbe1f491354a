#pragma once

#include <chrono>

#include "sched/auto_drafts.h"
#include "sched/scheduler.h"
#include "worker/leader/pipeline.h"

namespace lockstep::worker {

/// Gives a replica's sequences their drafts, by the method that the options name.
class Drafter {
 public:
  struct Config {
    SpeculativeMethod method = SpeculativeMethod::kNone;
    int drafts = 0;  ///< The most for each sequence in a step.
  };

  Drafter(const Config& config, const sched::Limits& limits, sched::Scheduler& scheduler,
          Pipeline& pipeline)
      : config_(config), scheduler_(scheduler), pipeline_(pipeline), auto_(limits, config.drafts) {}

  /// Call this before a step is planned,
  void begin_step();
  /// and this once its tokens are committed.
  void end_step(const sched::ScheduledStep& step, const Status& status);

 private:
  using Clock = std::chrono::steady_clock;

  Config config_;
  sched::Scheduler& scheduler_;
  Pipeline& pipeline_;
  sched::AutoDrafts auto_;
  Clock::time_point step_start_;
};

}  // namespace lockstep::worker
