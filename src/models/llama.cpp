#include "models/llama.h"

#include <cmath>

#include "base/error.h"
#include "models/rope.h"

namespace lockstep::models {
namespace {

layers::Attention::Config read_attention(const Config& config, const LlamaDefaults& defaults) {
  layers::Attention::Config a{.hidden = config.size("hidden_size"),
                              .heads = config.size("num_attention_heads")};
  a.kv_heads = config.size("num_key_value_heads", a.heads);
  a.head_dim = config.size("head_dim", defaults.head_dim.value_or(a.hidden / a.heads),
                           Config::kMaxSize / a.heads);
  if (a.heads % a.kv_heads != 0) {
    fail<InvalidArgument>("num_attention_heads ({}) is no multiple of num_key_value_heads ({})",
                          a.heads, a.kv_heads);
  }
  a.scale = static_cast<float>(1 / std::sqrt(a.head_dim));
  return a;
}

}  // namespace

LlamaConfig::LlamaConfig(const Config& config, const LlamaDefaults& defaults)
    : DecoderConfig(read_decoder(config, defaults.max_positions)) {
  attention = read_attention(config, defaults);
  rope = read_rope(config, heads().head_dim, max_positions);
}

LlamaConfig read_llama_config(const Config& config) {
  LlamaConfig llama(config, {});
  llama.read_attention_bias(config);
  llama.mlp_bias = config.flag("mlp_bias", false);
  return llama;
}

ModelSpec read_llama(const Config& config) { return make_spec(read_llama_config(config)); }

}  // namespace lockstep::models
