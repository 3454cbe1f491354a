#include "lockstep/plugin/box.h"

#include <algorithm>

namespace lockstep {

Box Box::narrow(int axis, int64_t start, int64_t length) const {
  Box part = *this;
  part.offset[axis] += start;
  part.extent[axis] = length;
  return part;
}

Box Box::relative_to(const Box& outer) const {
  Box moved = *this;
  for (int axis = 0; axis < offset.ndim(); ++axis) moved.offset[axis] -= outer.offset[axis];
  return moved;
}

std::optional<Box> intersect(const Box& a, const Box& b) {
  Box common = a;
  for (int axis = 0; axis < a.offset.ndim(); ++axis) {
    const int64_t begin = std::max(a.offset[axis], b.offset[axis]);
    const int64_t end = std::min(a.offset[axis] + a.extent[axis], b.offset[axis] + b.extent[axis]);
    if (end <= begin) return std::nullopt;
    common.offset[axis] = begin;
    common.extent[axis] = end - begin;
  }
  return common;
}

TensorView slice(const TensorView& view, const Box& box) {
  TensorView part = view;
  for (int axis = 0; axis < view.ndim(); ++axis) {
    part = part.narrow(axis, box.offset[axis], box.extent[axis]);
  }
  return part;
}

}  // namespace lockstep
