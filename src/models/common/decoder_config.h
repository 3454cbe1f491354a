#pragma once

#include "models/common/decoder.h"

/// Reads the parts of config.json that several families share.
namespace lockstep::models {

/// What transformers assumes for a family where its config is silent. A size that has no default
/// here is required.
struct Defaults {
  int max_positions = 2048;
  std::optional<int> head_dim;
  std::optional<int> kv_heads;
  double norm_epsilon = 1e-6;
  bool tied = false;
  bool is_gelu = false;  ///< The family's one activation is GELU's tanh form, and not SiLU.
  RopeDefaults rope;
  bool reads_own_rope = false;
  std::optional<int> vocab_size;
  std::optional<int> heads;
  std::optional<int> mlp_width;
};

/// Reads the keys that all families share, and leaves attention and experts to the caller.
DecoderConfig read_decoder(const Config& config, const Defaults& defaults);

/// A decoder with Llama's attention, for its relatives to change. No bias is on.
struct LlamaConfig : DecoderConfig {
  LlamaConfig(const Config& config, const Defaults& defaults);

  layers::Attention::Config& heads() { return std::get<layers::Attention::Config>(attention); }
  void read_attention_bias(const Config& config, bool fallback = false) {
    heads().qkv_bias = heads().output_bias = config.flag("attention_bias", fallback);
  }
  /// For a family whose sliding layers have a rope of their own.
  void read_ropes(const Config& config, double full_theta, double sliding_theta);
};

/// Llama itself, which is also the text model of others.
LlamaConfig read_llama_config(const Config& config);

/// Reads `layer_types`, whose entries are full_attention or else `other`. Without that key,
/// `is_other` says which layers are.
void read_layer_types(const Config& config, DecoderConfig& decoder, LayerType other,
                      const std::function<bool(int layer)>& is_other);

/// The same for sliding layers, with `sliding_window`.
void read_windows(const Config& config, DecoderConfig& decoder, std::optional<int> default_window,
                  const std::function<bool(int layer)>& slides);

/// For a family that has no `layer_types`: if there is a window, every layer has it.
void read_common_window(const Config& config, DecoderConfig& decoder,
                        std::optional<int> default_window);

/// Reads the keys that all experts share. Each family has its own keys for their count and width.
layers::MixtureOfExperts::Config read_experts(const Config& config, int experts, int width);

/// `n_shared_experts` of the routed ones' width.
void read_shared_experts(const Config& config, layers::MixtureOfExperts::Config& experts,
                         int fallback);

/// `n_group` and `topk_group`.
void read_expert_groups(const Config& config, layers::MixtureOfExperts::Config& experts,
                        std::optional<int> fallback = std::nullopt);

/// DeepSeek-V3's routing, which others have taken up: by sigmoids, with a bias on the choice, among
/// the best groups.
void read_biased_routing(const Config& config, layers::MixtureOfExperts::Config& experts,
                         std::optional<int> default_groups = std::nullopt);

/// Which layers have experts, by `decoder_sparse_step` and `mlp_only_layers`.
std::function<bool(int layer)> read_sparse_layers(const Config& config);

int read_prediction_layers(const Config& config);

}  // namespace lockstep::models
