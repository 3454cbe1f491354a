#include "worker/leader/drafter.h"

#include "sched/drafting.h"

namespace lockstep::worker {

void Drafter::begin_step() { step_start_ = Clock::now(); }

void Drafter::end_step(const sched::ScheduledStep& step, const Status& status) {
  if (config_.method == SpeculativeMethod::kAuto) {
    const std::chrono::duration<double> taken = Clock::now() - step_start_;
    return auto_.end_step(step, scheduler_.running(), taken.count());
  }
  if (config_.method == SpeculativeMethod::kNgram)
    return sched::draft_by_lookup(step, config_.drafts);
  if (config_.method != SpeculativeMethod::kMtp || !status.has_draft_weights) return;
  // Even an empty pass runs, since the layer has experts that other replicas need.
  sched::DraftPasses passes(scheduler_, step);
  for (int pass = 0; pass < config_.drafts; ++pass)
    passes.take(pipeline_.collect(pipeline_.submit(passes.plan_next())).results);
}

}  // namespace lockstep::worker
