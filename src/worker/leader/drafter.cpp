#include "worker/leader/drafter.h"

#include "sched/drafting.h"

namespace lockstep::worker {

void Drafter::begin_step() {}

void Drafter::end_step(const sched::ScheduledStep& step, const Status& status) {
  if (config_.method == SpeculativeMethod::kNgram)
    return sched::draft_by_lookup(step, config_.drafts);
  if (config_.method != SpeculativeMethod::kMtp || !status.has_draft_weights) return;
  // Even an empty pass runs, since the layer has experts that other replicas need.
  sched::DraftPasses passes(scheduler_, step);
  for (int pass = 0; pass < config_.drafts; ++pass)
    passes.take(pipeline_.collect(pipeline_.submit(passes.plan_next())).results);
}

}  // namespace lockstep::worker
