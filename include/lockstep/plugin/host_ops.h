#pragma once

#include <span>

#include "lockstep/export.h"
#include "lockstep/plugin/backend.h"
#include "lockstep/tensor.h"

/// What the host backends do to tensors in host memory, for a backend that wants the same bits. The
/// views of one call have one dtype and shape, or else InvalidArgument is thrown.
namespace lockstep::host_ops {

/// The views may be strided. They are the same or don't overlap.
LOCKSTEP_API void copy(const TensorView& from, const TensorView& to);

/// Folds contiguous inputs from left to right into a contiguous output, which may be one of them.
/// 16-bit floats are folded in float32 and rounded once.
LOCKSTEP_API void reduce(std::span<const TensorView> inputs, const TensorView& output, ReduceOp op);

}  // namespace lockstep::host_ops
