// How a replica gives samples to another, and takes them over.

#include "worker/leader/replica.h"

namespace lockstep::worker {

std::vector<sched::Progress> Replica::choose_moves(const AskForSamples& ask) const {
  if (!can_step()) return {};
  std::vector<sched::Progress> samples;
  for (const auto& [id, request] : requests_) request.list_progress(samples);
  const sched::Limits& limits = config_.limits;
  return sched::choose_moves(
      samples, {ask.costs, limits.max_sequences, limits.prefix_caching, ask.idle_replicas});
}

void Replica::execute(const AskForSamples& ask) {
  handovers_.emplace();
  // The steps in flight may end samples, but waiting for them would stall a device at every ask.
  if (choose_moves(ask).empty()) return;
  collect_until(0);
  std::map<RequestId, std::vector<int>> leaving;
  for (const sched::Progress& sample : choose_moves(ask))
    leaving[sample.request].push_back(sample.index);
  for (const auto& [id, indices] : leaving) {
    handovers_->push_back(requests_.at(id).hand_over(indices, scheduler_));
    moved_samples_ += std::ssize(indices);
    ended_samples_ += std::ssize(indices);
    changed_.push_back(id);
  }
}

// Their KV is computed afresh, so it does not matter which control calls they have missed.
void Replica::execute(Handover&& handover) {
  const RequestId id = handover.request.id;
  const LoadedAdapter* adapter = find_adapter(handover.request.lora);
  ActiveRequest& request = add_request(std::move(handover.request), std::move(handover.samples));
  if (handover.abort_error) return execute(Abort{id, *handover.abort_error});
  if (!request.lora().empty() && adapter == nullptr)
    return execute(Abort{id, describe_removed_adapter(request.lora())});
  start(id, request);
}

}  // namespace lockstep::worker
