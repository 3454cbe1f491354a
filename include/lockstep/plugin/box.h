#pragma once

#include <optional>

#include "lockstep/export.h"
#include "lockstep/tensor.h"

namespace lockstep {

/// A rectangular part of a tensor.
struct LOCKSTEP_API Box {
  Shape offset;
  Shape extent;

  static Box whole(const Shape& shape) { return {Shape::filled(shape.ndim(), 0), shape}; }

  int64_t numel() const { return extent.numel(); }
  /// The part of this box that is `length` long from `start` on one axis, counted from its corner.
  Box narrow(int axis, int64_t start, int64_t length) const;
  /// This box in the coordinates of `outer`.
  Box relative_to(const Box& outer) const;
  bool operator==(const Box&) const = default;
};

/// What two boxes of one tensor have in common, if anything.
LOCKSTEP_API std::optional<Box> intersect(const Box& a, const Box& b);

LOCKSTEP_API TensorView slice(const TensorView& view, const Box& box);

}  // namespace lockstep
