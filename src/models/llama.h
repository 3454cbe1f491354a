#pragma once

#include "models/decoder.h"

namespace lockstep::models {

/// What transformers assumes for a family where its config is silent.
struct LlamaDefaults {
  int max_positions = 2048;
  std::optional<int> head_dim;
};

/// A decoder with Llama's attention, for its relatives to change. No bias is on.
struct LlamaConfig : DecoderConfig {
  LlamaConfig(const Config& config, const LlamaDefaults& defaults);

  layers::Attention::Config& heads() { return std::get<layers::Attention::Config>(attention); }
  void read_attention_bias(const Config& config) {
    heads().qkv_bias = heads().output_bias = config.flag("attention_bias", false);
  }
};

LlamaConfig read_llama_config(const Config& config);
ModelSpec read_llama(const Config& config);

}  // namespace lockstep::models
