#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "comm/control/link.h"

namespace lockstep::comm {

class Watcher;

/// One rank's end of something that several ranks share: a communicator, a queue, or the making of
/// one. A thread that waits on it tells the watcher whom it waits for. The watcher enforces the
/// deadline, and wakes the thread if the job fails.
class Channel {
 public:
  struct Id {
    /// The members' ranks in the world.
    std::vector<int> ranks;
    /// For each member, how many setups it had shared with this rank when this was made.
    std::vector<uint64_t> serials;
    /// 0 for the setup itself, and counting up for what it makes.
    int index = 0;
  };

  /// These run under the watcher's lock, and so never after they have been replaced.
  struct Hooks {
    /// Makes the waiting thread look at stopped() and has_left() again.
    std::function<void()> wake;
    /// Breaks off a wait in a plugin.
    std::function<void()> abort;
  };

  /// Tells the watcher whom this thread waits for. It costs nothing until on() is called.
  class Wait {
   public:
    explicit Wait(Channel& channel) : channel_(channel) {}
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait() {
      if (begun_) end();
    }

    void on(int member);

   private:
    void end();

    Channel& channel_;
    bool begun_ = false;
  };

  enum class Patience { kTimeout, kWhileAlive };

  /// `activity` says what the waiting thread is doing, and is called only during a Wait.
  Channel(std::shared_ptr<Watcher> watcher, Id id, Patience patience,
          std::function<std::string()> activity);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  Watcher& watcher() const { return *watcher_; }
  const Id& id() const { return id_; }
  int rank() const { return rank_; }
  int size() const { return static_cast<int>(id_.ranks.size()); }
  std::string describe(int member) const;

  void set_hooks(Hooks hooks);

  /// Whether the job has failed or this end was stopped.
  bool stopped() const { return stopped_; }
  /// Why, once stopped.
  const std::string& reason() const { return reason_; }
  void throw_if_stopped() const;
  /// Whether that member has closed its end. All that it sent was sent before.
  bool has_left(int member) const { return left_[member]; }

  /// A count that the others learn when this end leaves, to tell whether they have missed anything.
  void set_progress(uint64_t progress) {
    progress_[rank_].store(progress, std::memory_order_release);
  }
  uint64_t final_progress(int member) const { return progress_[member]; }

  /// Wakes the waiting thread for good, and tells the other members that this end is closed.
  void stop(const std::string& reason);
  /// Tells them without waking anybody.
  void leave();

 private:
  friend class Watcher;

  struct Waiting {
    int member = 0;
    Clock::time_point since;
    bool warned = false;
  };

  // The caller of these holds the watcher's lock.
  void interrupt(const std::string& reason);
  void note_departure(int member);
  /// Whether a thread is in a wait that the timeout applies to.
  bool has_deadline() const;
  Stall stall() const;
  /// The member that has this rank in the world, or -1.
  int member_of(int world_rank) const;

  std::shared_ptr<Watcher> watcher_;
  Id id_;
  int rank_;
  Patience patience_;
  std::function<std::string()> activity_;
  std::atomic<bool> stopped_ = false;
  std::vector<std::atomic<bool>> left_;
  std::vector<std::atomic<uint64_t>> progress_;

  // Guarded by the watcher's lock.
  std::string reason_;
  Hooks hooks_;
  std::optional<Waiting> waiting_;
  bool announced_leaving_ = false;
  /// Set on a setup's own channel once other members may have finished, and so may leave.
  bool finishing_ = false;
};

}  // namespace lockstep::comm
