#pragma once

// The plugin's kernels/warp.h for a host compiler. Include that, not this.

#include <bit>
#include <cstring>
#include <utility>

#include "cuda/emulator/block.h"

#define LOCKSTEP_DEVICE inline
#define LOCKSTEP_UNROLL
#define LOCKSTEP_UNROLL_8
#define LOCKSTEP_NO_UNROLL

namespace lockstep::gpu {

using emulator::Block;
using emulator::Site;

inline int thread_index() { return Block::current().thread().index; }
inline int block_index() { return Block::current().index(); }
inline int thread_count() { return Block::current().grid().threads; }
inline int block_count() { return static_cast<int>(Block::current().grid().blocks); }

template <typename T>
T& shared_memory(Site site = Site::current()) {
  return *reinterpret_cast<T*>(Block::current().shared(sizeof(T), site));
}

inline void sync_block(Site site = Site::current()) { Block::current().meet_block(site); }

inline void sync_warp(Site site = Site::current()) {
  Block::current().meet_warp([](emulator::Thread*) {}, nullptr, site);
}

template <typename T>
T shuffle_xor(T value, int mask, Site site = Site::current()) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  emulator::Shuffle operands{0, thread_index() ^ mask, 0};
  std::memcpy(&operands.value, &value, sizeof(T));
  Block::current().meet_warp(emulator::Shuffle::run, &operands, site);
  std::memcpy(&value, &operands.result, sizeof(T));
  return value;
}

inline uint32_t ballot(bool vote, Site site = Site::current()) {
  emulator::Ballot operands{vote, 0};
  Block::current().meet_warp(emulator::Ballot::run, &operands, site);
  return operands.result;
}

inline void load_matrices(uint32_t (&out)[4], const void* row, Site site = Site::current(),
                          bool is_transposed = false) {
  Block::current().check_shared_vector(row, site);
  emulator::MatrixLoad operands{out, row, is_transposed};
  Block::current().meet_warp(emulator::MatrixLoad::run, &operands, site);
}

inline void load_matrices_transposed(uint32_t (&out)[4], const void* row,
                                     Site site = Site::current()) {
  load_matrices(out, row, site, true);
}

inline void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                Site site = Site::current()) {
  emulator::Mma operands{sums, a, {b0, b1}};
  Block::current().meet_warp(emulator::Mma::run, &operands, site);
}

inline void copy_async(void* shared, const void* global, int bytes, Site site = Site::current()) {
  Block::current().start_copy(shared, global, bytes, site);
}

inline void commit_copies() { ++Block::current().thread().committed_groups; }

template <int kPendingGroups>
void wait_copies() {
  Block::current().finish_copies(kPendingGroups);
}

inline uint32_t atomic_add(uint32_t* sum, uint32_t x) { return std::exchange(*sum, *sum + x); }
inline uint64_t atomic_add(uint64_t* sum, uint64_t x) { return std::exchange(*sum, *sum + x); }

inline uint32_t atomic_min(uint32_t* least, uint32_t x) {
  return std::exchange(*least, lesser(*least, x));
}

inline void await_previous_kernel() { Block::current().note_wait_for_previous(); }
inline void admit_next_kernel() {}

inline void prefetch(const void* global) {
  static_cast<void>(*static_cast<const volatile char*>(global));
}

inline uint32_t bits_of(float x) { return std::bit_cast<uint32_t>(x); }
inline float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

inline float maximum(float a, float b) {
  if (std::isnan(a) || std::isnan(b)) return float_of(0x7fffffff);
  return a == b ? float_of(bits_of(a) & bits_of(b)) : greater(a, b);
}

inline float rough_two_to_the(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float rough_inverse(float x) { return 1 / x; }

inline uint32_t pack_bf16(float low, float high) {
  const auto round = [](float x) {
    return std::isnan(x) ? 0x7fff : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

template <typename Kernel, typename Argument>
void kernel_entry(const void* bytes) {
  if (thread_count() > Kernel::kThreads) throw EngineError("a kernel is launched past its bounds");
  const Argument& argument = *static_cast<const Argument*>(bytes);
  Kernel::warm_up(argument);
  if (!Kernel::kAwaitsItself) await_previous_kernel();
  Kernel::run(argument);
}

}  // namespace lockstep::gpu
