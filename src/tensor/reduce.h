#pragma once

#include <cstddef>
#include <span>

#include "lockstep/plugin/backend.h"

namespace lockstep {

/// Throws InvalidArgument for a dtype that has no arithmetic.
void check_reducible(Dtype dtype);

/// Folds two or more arrays of `length` bytes from left to right, element by element. 16-bit floats
/// are folded in float32 and rounded once, integers wrap around, and min and max pass NaN on.
/// `output` may be one of the inputs.
void reduce(std::span<const std::byte* const> inputs, std::byte* output, size_t length, Dtype dtype,
            ReduceOp op);

}  // namespace lockstep
