#pragma once

#include <sched.h>
#include <sys/resource.h>

#include <chrono>

namespace lockstep {

/// How often another thread has taken over this one's CPU.
inline long times_displaced() {
  rusage usage{};
  ::getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nivcsw;
}

/// The part of a wait between spinning and sleeping. Returns whether `ready` became true.
///
/// A futex wake takes some 30 us, more than most waits, so one turn of yielding always pays. The
/// second shows whether anybody else wants the CPU, and more follow while nobody does: a virtual
/// CPU that goes idle can take a busy host milliseconds to resume, by when the thread that woke it
/// has gone to sleep in its turn.
template <typename Ready>
bool yield_until(const Ready& ready) {
  using std::chrono::steady_clock;
  constexpr std::chrono::microseconds kTurn{300};
  constexpr int kMaxTurns = 64;

  const auto yield_for_a_turn = [&] {
    for (const auto end = steady_clock::now() + kTurn; steady_clock::now() < end;) {
      ::sched_yield();
      if (ready()) return true;
    }
    return false;
  };
  if (yield_for_a_turn()) return true;
  const long displaced = times_displaced();
  for (int turn = 1; turn < kMaxTurns && times_displaced() == displaced; ++turn) {
    if (yield_for_a_turn()) return true;
  }
  return false;
}

}  // namespace lockstep
