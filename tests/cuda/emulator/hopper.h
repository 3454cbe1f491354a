#pragma once

// The plugin's kernels/hopper.h for a host compiler. Include that, not this.

#include "cuda/emulator/group_product.h"

namespace lockstep::gpu {

inline void init_barrier(Barrier& barrier, int arrivals) {
  Block::current().copy_engine().init(&barrier, arrivals);
}

inline void arrive_expecting(Barrier& barrier, int bytes) {
  Block::current().copy_engine().arrive(&barrier, bytes);
}

inline void arrive(Barrier& barrier) { arrive_expecting(barrier, 0); }

inline void wait_phase(Barrier& barrier, int parity, Site site = Site::current()) {
  Block::current().wait_phase(&barrier, parity, site);
}

inline void publish_writes() {}
inline void prefetch_map(const BoxMap& /*map*/) {}

inline void copy_box(void* panels, const BoxMap& map, int column, int line, int layer,
                     Barrier& barrier, Site site = Site::current()) {
  Block::current().start_box({static_cast<std::byte*>(panels), map, column, line, layer}, &barrier,
                             site);
}

template <int kRegisters>
void lower_registers_to() {}

template <int kRegisters>
void raise_registers_to() {}

inline int uniform(int value) { return value; }

class Operand {
 public:
  explicit Operand(const void* panel, int panel_bytes = 0)
      : place_{static_cast<const std::byte*>(panel), panel_bytes} {}

  Operand operator+(int bytes) const { return Operand(place_.start + bytes, place_.panel_bytes); }
  const emulator::PanelPlace& place() const { return place_; }

 private:
  emulator::PanelPlace place_;
};

inline void begin_products() {}
inline void commit_products() { ++Block::current().thread().committed_products; }

template <int kPendingCommits>
void wait_products(Site site = Site::current()) {
  int pending = kPendingCommits;
  Block::current().meet_warp(emulator::GroupProduct::finish, &pending, site);
}

template <int kCount>
void pin(float (& /*sums*/)[kCount]) {}

template <int kCount>
void multiply_async(float (&sums)[kCount], Operand a, Operand b, bool adds = true) {
  Block::current().thread().start({sums, 2 * kCount, nullptr, a.place(), b.place(), adds});
}

template <int kCount>
void multiply_held_async(float (&sums)[kCount], const uint32_t (&a)[4], Operand b, bool adds) {
  Block::current().thread().start({sums, 2 * kCount, a, {}, b.place(), adds});
}

}  // namespace lockstep::gpu
