#pragma once

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "base/range.h"

namespace lockstep::cpu {

inline constexpr size_t kCacheLine = 64;

/// Persistent threads that run one function together, in phases separated by barriers. Waiting
/// threads spin briefly and then sleep, so an idle team uses no CPU.
class ThreadTeam {
 public:
  /// One thread's view of the team.
  class Member {
   public:
    int index() const { return index_; }

    /// Ends a phase: returns once all members have called it.
    void barrier();

    /// Shares tasks 0 to count - 1 among the members; at most once a phase. Each walks its own
    /// consecutive share, so that it can prefetch for its next task, and then helps its neighbours.
    template <typename Task>
    void for_each(int64_t count, const Task& task) {
      const int size = team_.size();
      for (int turn = 0; turn < std::min(size, kNeighbours + 1); ++turn) {
        const int owner = (index_ + turn) % size;
        const Range share = even_share(count, size, owner);
        std::atomic<int64_t>& taken = team_.cursors_[owner].taken[phase_];
        while (taken.load(std::memory_order_relaxed) < share.size()) {
          const int64_t next = taken.fetch_add(1, std::memory_order_relaxed);
          if (next < share.size()) task(share.begin + next);
        }
      }
    }

   private:
    friend class ThreadTeam;
    // Looking at every other member would cost a large team more than it saves.
    static constexpr int kNeighbours = 3;

    Member(ThreadTeam& team, int index) : team_(team), index_(index) {}

    ThreadTeam& team_;
    int index_;
    int phase_ = 0;
  };

  using Job = std::function<void(Member&)>;

  explicit ThreadTeam(int size);
  ThreadTeam(const ThreadTeam&) = delete;
  ThreadTeam& operator=(const ThreadTeam&) = delete;
  ~ThreadTeam() { stop(); }

  int size() const { return static_cast<int>(cursors_.size()); }

  /// Runs the job on all members, the caller being member 0, in the default floating-point mode.
  /// The job must not throw.
  void run(const Job& job);

 private:
  // A counter that threads wait on.
  struct alignas(kCacheLine) Signal {
    std::atomic<uint32_t> count{0};
    std::atomic<uint32_t> sleepers{0};

    void raise();
    void wait_past(uint32_t seen, bool may_spin);
  };

  // Phases alternate between two counters, so one can be cleared while the other is in use.
  struct alignas(kCacheLine) Cursor {
    std::atomic<int64_t> taken[2] = {};
  };

  void serve(int index);
  void stop();

  // In a team that outnumbers its CPUs, a spinning member would keep a working one off its CPU.
  bool may_spin_;
  std::vector<Cursor> cursors_;
  Member caller_{*this, 0};
  const Job* job_ = nullptr;
  Signal started_;
  Signal released_;
  alignas(kCacheLine) std::atomic<int> arrived_{0};
  std::vector<std::jthread> threads_;
};

}  // namespace lockstep::cpu
