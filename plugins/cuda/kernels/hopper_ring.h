#pragma once

#include "kernels/hopper.h"

namespace lockstep::gpu {

/// The barriers of some buffers in shared memory, which some warps fill and others use in turn.
template <int kMostSlots>
struct Ring {
  Barrier filled[kMostSlots];
  Barrier freed[kMostSlots];

  /// The block must meet before it uses the ring.
  LOCKSTEP_DEVICE void init(int filling_threads, int using_warps) {
    if (thread_index() >= kMostSlots) return;
    init_barrier(filled[thread_index()], filling_threads);
    init_barrier(freed[thread_index()], using_warps);
    publish_writes();
  }

  LOCKSTEP_DEVICE void free(int slot) {
    if (lane_index() == 0) arrive(freed[slot]);
  }
};

/// A warp's way round a ring. Its functions wait for the next slot, and return that.
class Turns {
 public:
  LOCKSTEP_DEVICE explicit Turns(int slots) : slots_(slots) {}

  template <int kMostSlots>
  LOCKSTEP_DEVICE int next_free(Ring<kMostSlots>& ring) {
    wait_phase(ring.freed[slot_], parity_ ^ 1);  // In the first round that has always ended.
    return advance();
  }

  template <int kMostSlots>
  LOCKSTEP_DEVICE int next_filled(Ring<kMostSlots>& ring) {
    wait_phase(ring.filled[slot_], parity_);
    return advance();
  }

 private:
  LOCKSTEP_DEVICE int advance() {
    const int taken = slot_++;
    if (slot_ == slots_) {
      slot_ = 0;
      parity_ ^= 1;
    }
    return taken;
  }

  int slots_;
  int slot_ = 0;
  int parity_ = 0;
};

}  // namespace lockstep::gpu
