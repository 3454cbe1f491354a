#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/range.h"
#include "weights/table/weight_table.h"

namespace lockstep::layers {

/// A linear layer, as LoRA sees it.
struct LoraSite {
  /// Every rank has all of A, and the rows of B that it has of the layer's matrix. So, as there,
  /// no sum crosses a rank, and an adapter adds no collective.
  op::Linear::Adapter declare(weights::WeightTable& table, const std::string& module, int64_t rank,
                              float scale) const;

  int64_t inputs = 0;
  int64_t outputs = 0;
  Range own;
  std::vector<op::Linear::Adapter> adapters;  ///< Programs have those that are here when recorded.
};

/// By the module's name, such as "model.layers.0.mlp.up_proj".
using LoraSites = std::map<std::string, LoraSite>;

}  // namespace lockstep::layers
