// Reads the parts of config.json that several families share.

#include <cmath>

#include "base/error.h"
#include "models/common/decoder.h"

namespace lockstep::models {
namespace {

layers::Attention::Config read_attention(const Config& config, const LlamaDefaults& defaults) {
  layers::Attention::Config a{.hidden = config.size("hidden_size"),
                              .heads = config.size("num_attention_heads")};
  // To transformers, null means one for each head, whatever the family's default.
  const bool is_null = config.is_set_to_null("num_key_value_heads");
  a.kv_heads =
      config.size("num_key_value_heads", is_null ? a.heads : defaults.kv_heads.value_or(a.heads));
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

DecoderConfig read_decoder(const Config& config, int default_max_positions) {
  if (const std::string name = config.unrecorded().text("hidden_act", "silu");
      name != "silu" && name != "swish") {
    fail<InvalidArgument>("the activation {} is not supported; silu is", name);
  }
  return {.vocab_size = config.size("vocab_size"),
          .hidden = config.size("hidden_size"),
          .layers = config.size("num_hidden_layers", std::nullopt, Config::kMaxLayers),
          .max_positions =
              config.size("max_position_embeddings", default_max_positions, kPositionLimit),
          .norm_epsilon = static_cast<float>(config.positive("rms_norm_eps", 1e-6)),
          .tied = config.flag("tie_word_embeddings", false),
          .mlp_width = config.size("intermediate_size")};
}

layers::MixtureOfExperts::Config read_experts(const Config& config, int experts, int width) {
  constexpr int kMaxExperts = 4096;
  if (experts > kMaxExperts)
    fail<InvalidArgument>("{} experts a layer are more than {}", experts, kMaxExperts);
  return {.hidden = config.size("hidden_size"),
          .width = width,
          .experts = experts,
          .route = {.top_k = config.size("num_experts_per_tok", std::nullopt, experts)}};
}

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

}  // namespace lockstep::models
