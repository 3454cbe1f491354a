#pragma once

#include "lockstep/plugin/box.h"
#include "lockstep/plugin/program.h"

/// Weights in memory: a matrix is a list of panels, a vector an array of float32.
namespace lockstep::cpu {

size_t packed_bytes(Dtype dtype, const Shape& shape);

/// Writes a box of the weight at `storage`. Boxes that don't overlap may be written at once.
void pack(std::byte* storage, const Weight& weight, const Box& box, const TensorView& values);

void unpack(const std::byte* storage, const Weight& weight, const Box& box,
            const TensorView& values);

}  // namespace lockstep::cpu
