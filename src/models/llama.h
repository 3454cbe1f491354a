#pragma once

#include "layers/attention.h"
#include "models/config.h"
#include "models/model.h"

namespace lockstep::models {

/// Llama's architecture, with the options by which its relatives differ.
struct LlamaConfig {
  int vocab_size = 0;
  int layers = 0;
  int mlp_width = 0;
  int max_positions = 0;
  float norm_epsilon = 0;
  bool mlp_bias = false;
  bool tied = false;
  layers::Attention::Config attention;
  std::vector<float> rope_frequencies;
};

/// What transformers assumes for a family where its config is silent.
struct LlamaDefaults {
  int max_positions = 2048;
  std::optional<int> head_dim;
};

/// Reads the fields that the relatives share. No bias is on.
LlamaConfig read_llama_config(const Config& config, const LlamaDefaults& defaults);
ModelSpec make_llama_spec(const LlamaConfig& config);

ModelSpec read_llama(const Config& config);

}  // namespace lockstep::models
