#pragma once

#include <map>
#include <ranges>
#include <utility>

#include "sched/sequence.h"

namespace lockstep::sched {

/// The sequences that wait, by priority. No call takes time in proportion to their number.
class WaitingQueue {
 public:
  /// Behind the others of its priority,
  void push_back(Sequence& sequence) { insert(sequence, ++pushes_); }
  /// or before them.
  void push_front(Sequence& sequence) { insert(sequence, -++pushes_); }
  /// Returns whether it was there.
  bool erase(const Sequence& sequence);
  void erase(RequestId request);

  bool empty() const { return queue_.empty(); }
  Sequence& front() const { return *queue_.begin()->second; }
  /// Its iterators stay valid while other sequences come and go.
  auto in_order() const { return std::views::values(queue_); }

 private:
  using Queue = std::map<std::pair<int64_t, int64_t>, Sequence*>;

  void insert(Sequence& sequence, int64_t turn);

  Queue queue_;                                                  // By priority and turn.
  std::map<std::pair<RequestId, int>, Queue::iterator> places_;  // By request and index.
  int64_t pushes_ = 0;
};

}  // namespace lockstep::sched
