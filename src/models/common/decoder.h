#pragma once

#include <variant>

#include "layers/attention.h"
#include "layers/experts.h"
#include "layers/latent_attention.h"
#include "models/common/config.h"
#include "models/common/model_spec.h"
#include "models/common/rope.h"

namespace lockstep::models {

/// The last position that float32 counts exactly.
inline constexpr int kPositionLimit = 1 << 24;

/// The pre-norm decoder, with the options by which the families differ.
struct DecoderConfig {
  std::string prefix = "model";  ///< Starts the names of all its tensors but the head.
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

/// Reads the keys that all families share, and leaves attention and experts to the caller.
DecoderConfig read_decoder(const Config& config, int default_max_positions);
/// Reads the keys that all experts share. Each family has its own keys for their count and width.
layers::MixtureOfExperts::Config read_experts(const Config& config, int experts, int width);

/// What transformers assumes for a family where its config is silent.
struct LlamaDefaults {
  int max_positions = 2048;
  std::optional<int> head_dim;
  std::optional<int> kv_heads;
};

/// A decoder with Llama's attention, for its relatives to change. No bias is on.
struct LlamaConfig : DecoderConfig {
  LlamaConfig(const Config& config, const LlamaDefaults& defaults);

  layers::Attention::Config& heads() { return std::get<layers::Attention::Config>(attention); }
  void read_attention_bias(const Config& config) {
    heads().qkv_bias = heads().output_bias = config.flag("attention_bias", false);
  }
};

/// Llama itself, which is also the text model of others.
LlamaConfig read_llama_config(const Config& config);

/// What a family's `read` returns, once it has set its options.
ModelSpec make_spec(const DecoderConfig& config);

}  // namespace lockstep::models
