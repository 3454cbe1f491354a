#pragma once

#include <variant>

#include "layers/attention.h"
#include "layers/experts.h"
#include "layers/latent_attention.h"
#include "models/config.h"
#include "models/model.h"
#include "models/rope.h"

namespace lockstep::models {

/// The pre-norm decoder, with the options by which the families differ.
struct DecoderConfig {
  std::string prefix = "model";  ///< Of its tensors' names, but for the head.
  int vocab_size = 0;
  int hidden = 0;
  int layers = 0;
  int max_positions = 0;
  float norm_epsilon = 0;
  bool tied = false;
  bool takes_images = false;
  std::variant<layers::Attention::Config, layers::LatentAttention::Config> attention;
  Rope rope;

  int mlp_width = 0;
  bool mlp_bias = false;
  layers::MixtureOfExperts::Config experts;
  std::function<bool(int layer)> has_experts = [](int) { return false; };
  /// Multi-token-prediction layers, which are stored after the last. Only the first is used.
  int prediction_layers = 0;

  float embedding_scale = 1;
  float residual_scale = 1;  ///< Of what each attention and MLP adds.
  float logit_scale = 1;
};

/// Reads what all families share, which is neither attention nor experts.
DecoderConfig read_decoder(const Config& config, int default_max_positions);
/// Likewise for their experts, whose count and width have a different name in each.
layers::MixtureOfExperts::Config read_experts(const Config& config, int experts, int width);

ModelSpec make_spec(const DecoderConfig& config);

}  // namespace lockstep::models
