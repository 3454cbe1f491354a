#pragma once

#include <array>
#include <variant>
#include <vector>

#include "kernels/product.h"

namespace lockstep::gpu {

/// A product of all rows with the matrices that it lists, in float32 or gated.
struct DenseProduct {
  /// All that the choice of a kernel depends on, besides the rows.
  struct Shape {
    int depth = 0;
    bool is_gated = false;
    std::vector<std::pair<int, bool>> matrices;  ///< Their outputs, and whether each has a bias.

    Library::Problem problem(size_t matrix, int rows) const {
      return {rows, matrices[matrix].first, depth, matrices[matrix].second};
    }

    auto operator<=>(const Shape&) const = default;
  };

  /// A tile of the kernel for all GPUs, one of Hopper's, or the library's algorithm for each
  /// matrix.
  using Algorithms = std::vector<Library::Algorithm>;
  using Method = std::variant<int, TileShape, Algorithms>;

  Product product;
  /// These are for the library, which cannot gate: it leaves the two halves here.
  std::array<Matrix, 2> halves;
  void* workspace = nullptr;

  Shape shape() const;
  Library::Operands operands(size_t matrix) const;
  void run(Driver& driver, const Method& method, int rows) const;
};

}  // namespace lockstep::gpu
