#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <ctime>
#include <optional>

namespace lockstep {

/// The body of a spin loop.
inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Sleeps while `word` holds `expected`, and may return early. Works across processes.
inline void futex_wait(const std::atomic<uint32_t>& word, uint32_t expected,
                       std::optional<std::chrono::nanoseconds> limit = std::nullopt) {
  constexpr int64_t kBillion = 1'000'000'000;
  const int64_t nanoseconds = limit ? limit->count() : 0;
  const timespec span{nanoseconds / kBillion, nanoseconds % kBillion};
  ::syscall(SYS_futex, &word, FUTEX_WAIT, expected, limit ? &span : nullptr, nullptr, 0);
}

inline void futex_wake_all(const std::atomic<uint32_t>& word) {
  ::syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace lockstep
