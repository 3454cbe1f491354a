#pragma once

#include "sched/scheduler.h"

/// Guessing the next tokens. A draft is kept only if it is the token that is then drawn, so a wrong
/// guess costs time and changes nothing else.
namespace lockstep::sched {

/// What followed the sequence's last 4, 3 or 2 tokens the last time that they came up.
std::vector<TokenId> look_up_drafts(std::span<const TokenId> tokens, int count);

/// Gives the sequences of a committed step such drafts.
void draft_by_lookup(const ScheduledStep& step, int count);

/// The passes of a prediction layer after a committed step. The first pass takes all of the step's
/// rows but those of rejected drafts, to fill the layer's own KV. Each later pass takes one row for
/// each sequence.
class DraftPasses {
 public:
  DraftPasses(Scheduler& scheduler, const ScheduledStep& step)
      : scheduler_(scheduler), step_(step) {}

  StepPlan plan_next();
  /// The results of that plan's samples.
  void take(std::span<const SampleResult> results);

 private:
  struct Drafting {
    Sequence* sequence;
    SamplingState sampling;  // As if its drafts had been drawn.
    int32_t row;             // Its last, in the pass before.
  };

  void plan_first(StepPlan& plan);
  void plan_later(StepPlan& plan);

  Scheduler& scheduler_;
  const ScheduledStep& step_;
  bool is_first_ = true;
  std::vector<Drafting> drafting_;
};

}  // namespace lockstep::sched
