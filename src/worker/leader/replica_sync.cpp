#include "worker/leader/replica_sync.h"

#include <algorithm>
#include <limits>

#include "worker/peers/agreement.h"

namespace lockstep::worker {

ReplicaSync::ReplicaSync(comm::World& world, const std::vector<int>& leaders,
                         std::function<void()> on_wakeup)
    : leaders_(std::in_place, world, leaders, "dp"), on_wakeup_(std::move(on_wakeup)) {
  constexpr comm::QueueOptions kSmall{.slots = 16, .slot_bytes = 4096};
  const int first = leaders.front();
  const std::vector<int> others(leaders.begin() + 1, leaders.end());
  down_.emplace(world, first, others, "wakeup", kSmall);
  for (const int other : others) {
    if (world.rank() == first || world.rank() == other)
      ups_.emplace_back(world, other, std::vector{first}, "wakeup", kSmall);
  }
  if (world.rank() != first) {
    listeners_.emplace_back(&ReplicaSync::listen, this, std::ref(*down_));
    return;
  }
  for (comm::MessageQueue& up : ups_)
    listeners_.emplace_back(&ReplicaSync::listen, this, std::ref(up));
}

ReplicaSync::~ReplicaSync() {
  if (down_) down_->close();
  for (comm::MessageQueue& up : ups_) up.close();
}

ReplicaSync::Next ReplicaSync::decide(const Vote& vote) {
  while (wakeups_.try_pop()) {
  }
  if (idle_vote_ && woken_round_ < round_) {
    if (vote == idle_vote_) return Next::kWait;
    if (leaders_) send_wakeup(round_);
  }
  const Next next = hold_vote(vote);
  ++round_;
  idle_vote_ = next == Next::kWait ? std::optional(vote) : std::nullopt;
  return next;
}

ReplicaSync::Next ReplicaSync::hold_vote(const Vote& vote) {
  const std::vector<Vote> votes = leaders_ ? all_gather_value(*leaders_, vote) : std::vector{vote};
  const auto has_asked = [](const Vote& one) { return one.has_call || one.is_leaving; };
  if (std::ranges::all_of(votes, &Vote::is_leaving)) return Next::kLeave;
  if (std::ranges::all_of(votes, has_asked)) return Next::kCall;
  return std::ranges::any_of(votes, &Vote::has_work) ? Next::kStep : Next::kWait;
}

void ReplicaSync::send_wakeup(int64_t round) {
  (leaders_->rank() == 0 ? *down_ : ups_.front()).write(wire::encode(round));
}

void ReplicaSync::listen(comm::MessageQueue& queue) {
  attempt([&] {
    while (const std::optional<std::string> message = queue.read()) {
      const auto round = wire::decode<int64_t>(*message);
      note_wakeup(round);
      if (leaders_->rank() == 0) send_wakeup(round);
    }
  });
  // The last vote is over, or the job has failed, which the next vote then reports.
  note_wakeup(std::numeric_limits<int64_t>::max());
}

void ReplicaSync::note_wakeup(int64_t round) {
  int64_t known = woken_round_;
  while (known < round && !woken_round_.compare_exchange_weak(known, round)) {
  }
  wakeups_.push(round);
  on_wakeup_();
}

}  // namespace lockstep::worker
