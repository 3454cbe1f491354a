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
/// their leaders vote; any other decides alone.
///
/// A vote is a collective, and has a deadline. So after one that finds nothing to do, the leaders
/// sleep outside it, and the first that has news rings the others.
class ReplicaSync {
 public:
  struct Wish {
    bool has_work = false;
    bool has_call = false;  ///< A control call that all must make.
    bool is_leaving = false;

    bool operator==(const Wish&) const = default;
  };

  enum class Next : uint8_t { kWait, kStep, kCall, kLeave };

  ReplicaSync() = default;
  /// All of `leaders` make theirs together. `on_ring` is called on another thread.
  ReplicaSync(comm::World& world, const std::vector<int>& leaders, std::function<void()> on_ring);
  ReplicaSync(const ReplicaSync&) = delete;
  ReplicaSync& operator=(const ReplicaSync&) = delete;
  ~ReplicaSync();

  /// After kWait, call it again when the wish may have changed or the bell has rung.
  Next decide(const Wish& wish);
  /// For a leader that no command can wake any more.
  void wait_for_ring() { rings_.pop(); }

 private:
  Next vote(const Wish& wish);
  void ring(int64_t round);
  void listen(comm::MessageQueue& queue);
  void hear(int64_t round);

  std::optional<comm::Group> leaders_;
  // Rings go up to the first leader, and down from it to all.
  std::optional<comm::MessageQueue> down_;
  std::deque<comm::MessageQueue> ups_;
  std::function<void()> on_ring_;
  Mailbox<int64_t> rings_;
  std::atomic<int64_t> rung_round_ = -1;
  int64_t round_ = 0;
  std::optional<Wish> idle_wish_;
  std::vector<std::jthread> listeners_;
};

}  // namespace lockstep::worker
