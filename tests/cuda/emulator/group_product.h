#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep::gpu::emulator {

struct Thread;

struct PanelPlace {
  const std::byte* start = nullptr;
  int panel_bytes = 0;
};

/// A lane's operands of one of Hopper's products. It runs only when the warp waits for it, so a
/// buffer that is freed too soon gives wrong bits.
struct GroupProduct {
  float* sums;
  int columns;
  const uint32_t* held;  ///< If there is none, `a` is in shared memory, and `b` is transposed.
  PanelPlace a;
  PanelPlace b;
  bool adds;
  int commit = 0;

  /// Its operand is the number of commits that may stay pending.
  static void finish(Thread* lanes);
};

}  // namespace lockstep::gpu::emulator
