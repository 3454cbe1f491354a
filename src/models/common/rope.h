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
  /// LongRoPE's other angles, for an engine whose max_model_len is past `positions`.
  std::optional<op::RotaryAngles> long_angles;
};

/// What a family rotates, and what transformers assumes where its config is silent.
struct RopeDefaults {
  double theta = 10000;
  /// The share of a head that is rotated. Without one, the family always rotates all of it.
  std::optional<double> share;
  /// The config's parameters, if it has none.
  const Json* parameters = nullptr;
  /// Phi-3's: the default of original_max_position_embeddings, which hides the rope's own. There
  /// the types su and yarn are older names of longrope.
  std::optional<int> long_rope_context;
};

/// From `rope_parameters`, or the older `rope_theta` and `rope_scaling`. Throws InvalidArgument for
/// a kind of scaling that is not supported.
Rope read_rope(const Config& config, int head_dim, int max_positions,
               const RopeDefaults& defaults = {});

struct RopePair {
  Rope full;
  Rope sliding;
};

/// For a family that has one for each type of layer. The older keys describe the full layers', and
/// `sliding_theta` is the default of the others'.
RopePair read_rope_pair(const Config& config, int head_dim, int max_positions, double full_theta,
                        double sliding_theta);

}  // namespace lockstep::models
