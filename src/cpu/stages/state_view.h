#pragma once

#include "cpu/stages/stage.h"

namespace lockstep::cpu {

/// One op's recurrent state, with its address resolved.
struct StateView {
  StateView(const Memory& memory, const RecurrentState& state)
      : base(memory.address(state.location)), slot_stride(state.slot_stride) {}

  /// Some floats of a chunk's slot, as the chunk finds them: a new sequence's are cleared.
  float* open(const Chunk& chunk, size_t first, size_t count) const {
    float* const floats = reinterpret_cast<float*>(base + chunk.state * slot_stride) + first;
    if (chunk.position == 0) std::fill_n(floats, count, 0.0F);
    return floats;
  }

  std::byte* base;
  size_t slot_stride;
};

}  // namespace lockstep::cpu
