#include "worker/leader/replica_sync.h"

#include <algorithm>
#include <limits>

#include "worker/peers/agreement.h"

namespace lockstep::worker {

ReplicaSync::ReplicaSync(comm::World& world, const std::vector<int>& leaders,
                         std::function<void()> on_ring)
    : leaders_(std::in_place, world, leaders, "dp"), on_ring_(std::move(on_ring)) {
  constexpr comm::QueueOptions kSmall{.slots = 16, .slot_bytes = 4096};
  const int first = leaders.front();
  const std::vector<int> others(leaders.begin() + 1, leaders.end());
  down_.emplace(world, first, others, "bell", kSmall);
  for (const int other : others) {
    if (world.rank() == first || world.rank() == other)
      ups_.emplace_back(world, other, std::vector{first}, "bell", kSmall);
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

ReplicaSync::Next ReplicaSync::decide(const Wish& wish) {
  while (rings_.try_pop()) {
  }
  if (idle_wish_ && rung_round_ < round_) {
    if (wish == idle_wish_) return Next::kWait;
    if (leaders_) ring(round_);
  }
  const Next next = vote(wish);
  ++round_;
  idle_wish_ = next == Next::kWait ? std::optional(wish) : std::nullopt;
  return next;
}

ReplicaSync::Next ReplicaSync::vote(const Wish& wish) {
  const std::vector<Wish> wishes = leaders_ ? all_gather_value(*leaders_, wish) : std::vector{wish};
  const auto has_asked = [](const Wish& one) { return one.has_call || one.is_leaving; };
  if (std::ranges::all_of(wishes, &Wish::is_leaving)) return Next::kLeave;
  if (std::ranges::all_of(wishes, has_asked)) return Next::kCall;
  return std::ranges::any_of(wishes, &Wish::has_work) ? Next::kStep : Next::kWait;
}

void ReplicaSync::ring(int64_t round) {
  (leaders_->rank() == 0 ? *down_ : ups_.front()).write(wire::encode(round));
}

void ReplicaSync::listen(comm::MessageQueue& queue) {
  attempt([&] {
    while (const std::optional<std::string> message = queue.read()) {
      const auto round = wire::decode<int64_t>(*message);
      hear(round);
      if (leaders_->rank() == 0) ring(round);
    }
  });
  // The last vote is over, or the job has failed, which the next vote then reports.
  hear(std::numeric_limits<int64_t>::max());
}

void ReplicaSync::hear(int64_t round) {
  int64_t known = rung_round_;
  while (known < round && !rung_round_.compare_exchange_weak(known, round)) {
  }
  rings_.push(round);
  on_ring_();
}

}  // namespace lockstep::worker
