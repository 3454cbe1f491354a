#pragma once

#include <cstddef>

#include "cpu/runtime/thread_team.h"

namespace lockstep::cpu {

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

}  // namespace lockstep::cpu
