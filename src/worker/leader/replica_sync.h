#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <optional>
#include <thread>

#include "base/mailbox.h"
#include "lockstep/comm/group.h"
#include "lockstep/comm/message_queue.h"

namespace lockstep::worker {

/// Decides what a replica does next. Replicas that share experts need each other for every step, so
/// their leaders vote on it. A replica that shares none decides alone.
///
/// A vote is a collective, and has a deadline. An idle leader therefore cannot wait in one. After a
/// vote finds nothing to do, each leader sleeps on its own, and the first whose state changes wakes
/// the others for the next vote.
class ReplicaSync {
 public:
  struct Vote {
    bool has_work = false;
    bool has_call = false;  ///< A control call that all must make.
    bool is_leaving = false;

    bool operator==(const Vote&) const = default;
  };

  enum class Next : uint8_t { kWait, kStep, kCall, kLeave };

  ReplicaSync() = default;
  /// All of `leaders` construct theirs together. `on_wakeup` is called on another thread.
  ReplicaSync(comm::World& world, const std::vector<int>& leaders, std::function<void()> on_wakeup);
  ReplicaSync(const ReplicaSync&) = delete;
  ReplicaSync& operator=(const ReplicaSync&) = delete;
  ~ReplicaSync();

  /// After kWait, call it again when this leader's vote may have changed, or after a wakeup.
  Next decide(const Vote& vote);
  /// For a leader whose command queue has been closed, so that only another leader can wake it.
  void wait_for_wakeup() { wakeups_.pop(); }

 private:
  Next hold_vote(const Vote& vote);
  void send_wakeup(int64_t round);
  void listen(comm::MessageQueue& queue);
  void note_wakeup(int64_t round);

  std::optional<comm::Group> leaders_;
  // A wakeup goes up to the first leader, which sends it down to all.
  std::optional<comm::MessageQueue> down_;
  std::deque<comm::MessageQueue> ups_;
  std::function<void()> on_wakeup_;
  Mailbox<int64_t> wakeups_;
  std::atomic<int64_t> woken_round_ = -1;
  int64_t round_ = 0;
  std::optional<Vote> idle_vote_;
  std::vector<std::jthread> listeners_;
};

}  // namespace lockstep::worker
