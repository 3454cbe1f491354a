#pragma once

#include <variant>

#include "layers/attention.h"
#include "layers/delta_net.h"
#include "layers/experts.h"
#include "layers/latent_attention.h"
#include "models/common/config.h"
#include "models/common/model_spec.h"
#include "models/common/rope.h"

namespace lockstep::models {

/// The last position that float32 counts exactly.
inline constexpr int kPositionLimit = 1 << 24;

/// How a layer mixes tokens. transformers has these in `layer_types`.
enum class LayerType : uint8_t { kFull, kSliding, kLinear };

/// Where a layer normalises, around each of its two blocks.
enum class Norms : uint8_t { kBefore, kAfter, kBoth };

/// The decoder, with the options by which the families differ.
struct DecoderConfig {
  std::string prefix = "model";  ///< Starts the names of all its tensors but the head.
  int vocab_size = 0;
  int hidden = 0;
  int layers = 0;
  int max_positions = 0;
  layers::RmsNorm::Config norm;
  Norms norms = Norms::kBefore;
  bool tied = false;
  bool takes_images = false;

  std::vector<LayerType> layer_types;  ///< Empty if all are full.
  std::variant<layers::Attention::Config, layers::LatentAttention::Config> attention;
  int window = 0;                           ///< Of the sliding layers.
  layers::GatedDeltaNet::Config delta_net;  ///< Of the linear ones.
  Rope rope;
  std::optional<Rope> sliding_rope;  ///< If those layers have their own.
  std::function<bool(int layer)> rotates = [](int) { return true; };

  layers::GatedMlp::Config mlp;
  layers::MixtureOfExperts::Config experts;
  std::function<bool(int layer)> has_experts = [](int) { return false; };
  /// Multi-token-prediction layers, which are stored after the last. Only the first is used.
  int prediction_layers = 0;

  float embedding_scale = 1;
  bool rounds_embedding_scale = false;  ///< To the compute dtype, as the model was trained.
  float residual_scale = 1;             ///< Of what each attention and MLP adds.
  float logit_scale = 1;
  float logit_cap = 0;  ///< If not 0, the logits go through a SoftCap.

  LayerType type_of(int layer) const {
    return layer < std::ssize(layer_types) ? layer_types[layer] : LayerType::kFull;
  }
};

/// What a family's `read` returns, once it has set its options.
ModelSpec make_spec(const DecoderConfig& config);

}  // namespace lockstep::models
