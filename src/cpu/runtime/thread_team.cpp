#include "cpu/runtime/thread_team.h"

#include "base/os/float_mode.h"
#include "base/os/futex.h"
#include "base/os/host.h"
#include "base/os/yielding.h"

namespace lockstep::cpu {
namespace {

// Most waits last only until another thread has finished its task.
constexpr int kSpins = 200;

}  // namespace

void ThreadTeam::Signal::raise() {
  count.fetch_add(1);
  if (sleepers.load() > 0) futex_wake_all(count);
}

void ThreadTeam::Signal::wait_past(uint32_t seen, bool may_spin) {
  if (may_spin) {
    for (int spin = 0; spin < kSpins; ++spin) {
      if (count.load() != seen) return;
      cpu_relax();
    }
    if (yield_until([&] { return count.load() != seen; })) return;
  }
  sleepers.fetch_add(1);
  while (count.load() == seen) futex_wait(count, seen);
  sleepers.fetch_sub(1);
}

void ThreadTeam::Member::barrier() {
  phase_ ^= 1;
  team_.cursors_[index_].taken[phase_].store(0, std::memory_order_relaxed);
  if (team_.size() == 1) return;
  const uint32_t seen = team_.released_.count.load();
  if (team_.arrived_.fetch_add(1) + 1 < team_.size()) {
    team_.released_.wait_past(seen, team_.may_spin_);
    return;
  }
  team_.arrived_.store(0, std::memory_order_relaxed);
  team_.released_.raise();
}

ThreadTeam::ThreadTeam(int size) : may_spin_(size <= allowed_cpus()), cursors_(size) {
  try {
    for (int index = 1; index < size; ++index)
      threads_.emplace_back(&ThreadTeam::serve, this, index);
  } catch (...) {
    stop();
    throw;
  }
}

void ThreadTeam::run(const Job& job) {
  const DefaultFloatMode float_mode;
  job_ = &job;
  started_.raise();
  job(caller_);
  caller_.barrier();
}

void ThreadTeam::serve(int index) {
  const DefaultFloatMode float_mode;
  Member member(*this, index);
  for (uint32_t jobs = 0;; ++jobs) {
    started_.wait_past(jobs, may_spin_);
    if (job_ == nullptr) return;
    (*job_)(member);
    member.barrier();
  }
}

void ThreadTeam::stop() {
  job_ = nullptr;
  started_.raise();
}

}  // namespace lockstep::cpu
