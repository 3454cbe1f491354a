#include "engine/requests/replica_router.h"

#include <algorithm>
#include <limits>
#include <tuple>

namespace lockstep::engine {

void ReplicaRouter::submit(worker::Submit request) {
  const RequestId id = request.id;
  queue_.emplace(request.priority, id);
  waiting_.emplace(id, std::move(request));
  fill_replicas();
}

void ReplicaRouter::abort(const worker::Abort& abort) {
  const RequestId id = abort.id;
  if (const auto waiting = waiting_.find(id); waiting != waiting_.end()) send(waiting);
  if (const auto sent = sent_.find(id); sent != sent_.end()) send_(sent->second.replica, abort);
}

void ReplicaRouter::hold_from(std::optional<RequestId> id) {
  first_held_ = id;
  fill_replicas();
}

void ReplicaRouter::send_all_waiting() {
  while (!waiting_.empty()) send(waiting_.begin());
}

void ReplicaRouter::take_report(const worker::Report& report) {
  Load& load = loads_[report.replica];
  load.ended_samples = report.ended_samples;
  for (const RequestOutput& output : report.outputs) {
    if (output.status == RequestStatus::kRunning) continue;
    load.prompt_tokens -= sent_.at(output.id).prompt_tokens;
    sent_.erase(output.id);
  }
  fill_replicas();
}

std::vector<int64_t> ReplicaRouter::requests_per_replica() const {
  std::vector<int64_t> counts(loads_.size());
  std::ranges::transform(loads_, counts.begin(), &Load::requests);
  return counts;
}

int64_t ReplicaRouter::unfinished_samples() const {
  int64_t samples = 0;
  for (const Load& load : loads_) samples += load.live_samples();
  for (const auto& [id, request] : waiting_) samples += request.params.n;
  return samples;
}

bool ReplicaRouter::has_room(const Load& load) const {
  return load.live_samples() < room_.samples && load.prompt_tokens < room_.prompt_tokens;
}

int ReplicaRouter::replica_for(const worker::Submit& request) const {
  if (request.processor) return 0;  // The one in this process.
  const auto busyness = [this](const Load& load) {
    return std::tuple(!has_room(load), load.live_samples(), load.prompt_tokens, load.requests);
  };
  return static_cast<int>(std::ranges::min_element(loads_, {}, busyness) - loads_.begin());
}

void ReplicaRouter::send(Waiting::iterator request) {
  worker::Submit submit = std::move(waiting_.extract(request).mapped());
  queue_.erase({submit.priority, submit.id});
  const Sent sent{replica_for(submit), std::ssize(submit.prompt)};
  Load& load = loads_[sent.replica];
  ++load.requests;
  load.samples += submit.params.n;
  load.prompt_tokens += sent.prompt_tokens;
  sent_.emplace(submit.id, sent);
  send_(sent.replica, std::move(submit));
}

void ReplicaRouter::fill_replicas() {
  for (auto next = queue_.begin(); next != queue_.end();) {
    const auto [priority, id] = *next++;
    if (first_held_ && id >= *first_held_) {  // And so are the rest of its priority.
      next = queue_.upper_bound({priority, std::numeric_limits<RequestId>::max()});
      continue;
    }
    const auto request = waiting_.find(id);
    if (!has_room(loads_[replica_for(request->second)])) return;
    send(request);
  }
}

}  // namespace lockstep::engine
