#pragma once

#include <atomic>
#include <cstdint>

#include "lockstep/export.h"

/// What the strict platforms of one process have been asked for.
struct StrictCounts {
  std::atomic<int64_t> stalls;            ///< Waits that left no step in the queue.
  std::atomic<int64_t> overlapped_waits;  ///< For a download with a later step queued behind it.
  std::atomic<int64_t> commits;
  std::atomic<int64_t> committed_bytes;  ///< At present.
  std::atomic<int64_t> compilations;
};

/// In the plugin.
extern "C" LOCKSTEP_API StrictCounts* strict_counts();
