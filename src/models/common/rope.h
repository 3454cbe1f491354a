#pragma once

#include "lockstep/plugin/program.h"
#include "models/common/config.h"

namespace lockstep::models {

struct Rope {
  op::RotaryAngles angles;
  /// YaRN's factor for all of a query and a key, which only DeepSeek applies.
  double all_dim_scale = 1;
  /// The context that the scaling is made for, and the longest that it may be. They differ for
  /// linear scaling, where some configs have lengthened max_position_embeddings and others not.
  double positions = 0;
  double most_positions = 0;
};

/// For `head_dim` rotated elements, from `rope_parameters` or the older `rope_theta` and
/// `rope_scaling`. Throws InvalidArgument for a kind of scaling that is not supported.
Rope read_rope(const Config& config, int head_dim, int max_positions);

}  // namespace lockstep::models
