#pragma once

#include "sched/scheduler.h"
#include "worker/leader/pipeline.h"

namespace lockstep::worker {

/// Gives a replica's sequences their drafts, by the method that the options name.
class Drafter {
 public:
  struct Config {
    SpeculativeMethod method = SpeculativeMethod::kNone;
    int drafts = 0;  ///< For each sequence in a step.
  };

  Drafter(const Config& config, const sched::Limits& limits, sched::Scheduler& scheduler,
          Pipeline& pipeline)
      : config_(config), limits_(limits), scheduler_(scheduler), pipeline_(pipeline) {}

  /// Call this before a step is planned,
  void begin_step();
  /// and this once its tokens are committed.
  void end_step(const sched::ScheduledStep& step, const Status& status);

 private:
  Config config_;
  sched::Limits limits_;
  sched::Scheduler& scheduler_;
  Pipeline& pipeline_;
};

}  // namespace lockstep::worker
