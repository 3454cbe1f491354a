#include "sched/waiting_queue.h"

namespace lockstep::sched {

void WaitingQueue::insert(Sequence& sequence, int64_t turn) {
  places_[{sequence.request, sequence.index}] =
      queue_.emplace(std::pair(sequence.priority, turn), &sequence).first;
}

bool WaitingQueue::erase(const Sequence& sequence) {
  const auto place = places_.extract({sequence.request, sequence.index});
  if (place) queue_.erase(place.mapped());
  return !place.empty();
}

void WaitingQueue::erase(RequestId request) {
  auto place = places_.lower_bound({request, 0});
  for (; place != places_.end() && place->first.first == request; place = places_.erase(place))
    queue_.erase(place->second);
}

}  // namespace lockstep::sched
