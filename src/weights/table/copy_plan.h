#pragma once

#include <span>
#include <string>
#include <vector>

#include "lockstep/plugin/box.h"

namespace lockstep::weights {

/// A box of a named tensor, in the coordinates that the tensor has in a checkpoint.
struct TensorPart {
  std::string name;
  Shape shape;  ///< Of the whole tensor.
  Box box;
};

struct Copy {
  size_t need = 0;  ///< Indices into the lists that were planned for.
  size_t offer = 0;
  Box box;
};

struct CopyPlan {
  /// No two write the same element: where offers overlap, the first counts.
  std::vector<Copy> copies;
  /// The needs that the offers don't cover.
  std::vector<size_t> incomplete;
};

/// Adds the pieces of `box` that lie outside `hole`, which is inside it.
void subtract(Box box, const Box& hole, std::vector<Box>& pieces);

/// Intersects what the layers need with what a source has. Throws ModelError for an offer whose
/// name no need has, or whose tensor has another shape.
CopyPlan plan_copies(std::span<const TensorPart> needs, std::span<const TensorPart> offers);

}  // namespace lockstep::weights
