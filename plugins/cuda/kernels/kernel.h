#pragma once

// What all kernels are built from, on top of the primitives.

#include "kernels/warp.h"

namespace lockstep::gpu {

/// A kernel derives from this, and has a static run() that takes its one argument.
template <int kMaxThreads, int kBlocks = 1>
struct Kernel {
  static constexpr int kThreads = kMaxThreads;
  static constexpr int kResidentBlocks = kBlocks;  ///< It bounds the registers.

  static constexpr bool kNeedsHopper = false;
  /// If so, run() starts early, and calls await_previous_kernel() in every block.
  static constexpr bool kAwaitsItself = false;

  /// Runs before await_previous_kernel().
  template <typename Argument>
  static LOCKSTEP_DEVICE void warm_up(const Argument& /*argument*/) {}
};

/// A short kernel. It admits the next one at once, and reads the batch before it waits.
template <int kMaxThreads, int kBlocks = 1>
struct EarlyKernel : Kernel<kMaxThreads, kBlocks> {
  static constexpr bool kAwaitsItself = true;

  template <typename Argument>
  static LOCKSTEP_DEVICE void warm_up(const Argument& /*argument*/) {
    admit_next_kernel();
  }
};

/// One that uses hopper.h. In the code for other GPUs it only fails.
template <int kMaxThreads, int kBlocks>
struct HopperKernel : Kernel<kMaxThreads, kBlocks> {
  static constexpr bool kNeedsHopper = true;
  static constexpr bool kAwaitsItself = true;
};

template <typename K, typename Argument>
void launch(Driver& driver, int64_t blocks, const Argument& argument, size_t shared_bytes = 0,
            int threads = K::kThreads) {
  if (blocks == 0) return;
  driver.launch(reinterpret_cast<const void*>(&kernel_entry<K, Argument>),
                {blocks, threads, shared_bytes}, std::as_bytes(std::span(&argument, 1)));
}

LOCKSTEP_DEVICE int lane_index() { return thread_index() & (kLanes - 1); }
LOCKSTEP_DEVICE int warp_index() { return thread_index() >> 5; }

/// A row of shared memory. An odd number of vectors apart, eight rows meet no bank twice.
template <int kWidth>
using Line = Vector<Bf16>[kWidth / 8 + 1];

/// Starts to copy the elements from `at` to `at + 8` of a row, with zeros for those past `width`.
LOCKSTEP_DEVICE void fetch_vector(Vector<Bf16>* to, const Bf16* row, int at, int width) {
  const int bytes = 2 * lesser(greater(width - at, 0), 8);
  copy_async(to, bytes > 0 ? row + at : row, bytes);
}

/// Every lane gets the result, by one fixed tree.
template <typename T, typename Combine>
LOCKSTEP_DEVICE T warp_reduce(T x, Combine combine) {
  LOCKSTEP_UNROLL
  for (int mask = kLanes / 2; mask > 0; mask /= 2) x = combine(x, shuffle_xor(x, mask));
  return x;
}

/// Likewise for the block, whose warps are combined in order. `parts` is shared, with one for each.
template <typename T, typename Combine>
LOCKSTEP_DEVICE T block_reduce(T x, T* parts, Combine combine) {
  x = warp_reduce(x, combine);
  if (lane_index() == 0) parts[warp_index()] = x;
  sync_block();
  T total = parts[0];
  for (int warp = 1; warp < thread_count() / kLanes; ++warp) total = combine(total, parts[warp]);
  sync_block();
  return total;
}

struct Sum {
  template <typename T>
  LOCKSTEP_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Maximum {
  LOCKSTEP_DEVICE float operator()(float a, float b) const { return maximum(a, b); }
  LOCKSTEP_DEVICE uint64_t operator()(uint64_t a, uint64_t b) const { return greater(a, b); }
};

}  // namespace lockstep::gpu
