#pragma once

#include <cstddef>

#include "cpu/runtime/thread_team.h"

namespace lockstep::cpu {

inline constexpr size_t kPageBytes = 4096;

/// Claims cache lines that this core will soon write. Stores that miss fill the store buffer, and
/// then hold up all that follows them.
inline void prefetch_for_writing(const std::byte* first, size_t bytes, size_t step = kCacheLine) {
  for (size_t offset = 0; offset < bytes; offset += step) {
#if defined(__x86_64__)
    // The builtin would only prefetch for reading, unless all of the program needed PRFCHW.
    asm volatile("prefetchw %0" : : "m"(first[offset]));
#else
    __builtin_prefetch(first + offset, 1);
#endif
  }
}

/// Unless this and the next are inlined, g++ finds that they have no effect and drops the call.
[[gnu::always_inline]] inline void prefetch_for_reading(const std::byte* first, size_t bytes) {
  for (size_t offset = 0; offset < bytes; offset += kCacheLine) __builtin_prefetch(first + offset);
}

/// Reads a line of each page, well before the rest is needed. A prefetch that first has to look its
/// page up comes too late, most of all in a virtual machine.
[[gnu::always_inline]] inline void touch_pages(const std::byte* first, size_t bytes) {
  for (size_t offset = 0; offset < bytes; offset += kPageBytes)
    __builtin_prefetch(first + offset, 0, 2);
}

}  // namespace lockstep::cpu
