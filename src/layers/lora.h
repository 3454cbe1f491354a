#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "base/range.h"
#include "weights/table/weight_table.h"

namespace lockstep::layers {

/// A linear layer, as LoRA sees it.
struct LoraSite {
  /// Some rows that this rank multiplies by. A module that stands for several matrices, such as
  /// qkv_proj, has a part for each.
  struct Part {
    Range rows;
    std::vector<op::Linear::Adapter>
        adapters;  ///< Programs have those that are here when recorded.
  };

  /// One for each part. Every rank has all of A, and the rows of B that it has of the layer's
  /// matrix. So, as there, no sum crosses a rank, and an adapter adds no collective.
  std::vector<op::Linear::Adapter> declare(weights::WeightTable& table, const std::string& module,
                                           int64_t rank, float scale) const;

  int64_t inputs = 0;
  int64_t outputs = 0;
  std::deque<Part> parts;
  bool is_elsewhere = false;  ///< In another stage, so that this rank needs none of A either.
};

/// By the module's name, such as "model.layers.0.mlp.up_proj".
using LoraSites = std::map<std::string, LoraSite>;

}  // namespace lockstep::layers
