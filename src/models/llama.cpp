#include "models/llama.h"

#include "base/error.h"
#include "models/rope.h"

namespace lockstep::models {
namespace {

using namespace layers;

class DecoderLayer {
 public:
  DecoderLayer(Context& context, const std::string& name, const LlamaConfig& c)
      : input_norm_(context, name + ".input_layernorm", c.attention.hidden, c.norm_epsilon),
        attention_(context, name + ".self_attn", c.attention),
        post_attention_norm_(context, name + ".post_attention_layernorm", c.attention.hidden,
                             c.norm_epsilon),
        mlp_(context, name + ".mlp", c.attention.hidden, c.mlp_width, c.mlp_bias) {}

  Value record(Recorder& r, Value x, Value angles) const {
    x = r.add(x, attention_.record(r, input_norm_.record(r, x), angles));
    return r.add(x, mlp_.record(r, post_attention_norm_.record(r, x)));
  }

 private:
  RmsNorm input_norm_;
  Attention attention_;
  RmsNorm post_attention_norm_;
  GatedMlp mlp_;
};

class Llama : public Model {
 public:
  Llama(Context& context, const LlamaConfig& c)
      : rope_frequencies_(c.rope_frequencies),
        vocabulary_(context, {"model.embed_tokens.weight", "lm_head.weight", c.vocab_size,
                              c.attention.hidden, c.tied}),
        norm_(context, "model.norm", c.attention.hidden, c.norm_epsilon) {
    for (int i = 0; i < c.layers; ++i)
      layers_.emplace_back(context, fmt::format("model.layers.{}", i), c);
  }

  Value record_hidden(Recorder& r) const override {
    const Value angles = r.rotary_angles(rope_frequencies_);
    Value x = vocabulary_.record_embedding(r);
    for (const DecoderLayer& layer : layers_) x = layer.record(r, x, angles);
    return x;
  }

  Value record_logits(Recorder& r, Value hidden) const override {
    return vocabulary_.record_logits(r, norm_.record(r, hidden));
  }

 private:
  std::vector<float> rope_frequencies_;
  Vocabulary vocabulary_;
  RmsNorm norm_;
  std::vector<DecoderLayer> layers_;
};

Attention::Config read_attention(const Config& config, const LlamaDefaults& defaults) {
  Attention::Config a{.hidden = config.size("hidden_size"),
                      .heads = config.size("num_attention_heads")};
  a.kv_heads = config.size("num_key_value_heads", a.heads);
  a.head_dim = config.size("head_dim", defaults.head_dim.value_or(a.hidden / a.heads),
                           Config::kMaxSize / a.heads);
  if (a.heads % a.kv_heads != 0) {
    fail<InvalidArgument>("num_attention_heads ({}) is no multiple of num_key_value_heads ({})",
                          a.heads, a.kv_heads);
  }
  if (a.head_dim == 0 || a.head_dim % 2 != 0) {
    fail<InvalidArgument>("head_dim is {}, but rotary positions turn pairs of elements",
                          a.head_dim);
  }
  return a;
}

}  // namespace

LlamaConfig read_llama_config(const Config& config, const LlamaDefaults& defaults) {
  constexpr int kMaxLayers = 4096;
  constexpr int kMaxPositions = 1 << 24;  // The last that float32 counts exactly.
  if (const std::string name = config.text("hidden_act", "silu");
      name != "silu" && name != "swish") {
    fail<InvalidArgument>("the activation {} is not supported; silu is", name);
  }
  const Attention::Config attention = read_attention(config, defaults);
  return {.vocab_size = config.size("vocab_size"),
          .layers = config.size("num_hidden_layers", std::nullopt, kMaxLayers),
          .mlp_width = config.size("intermediate_size"),
          .max_positions =
              config.size("max_position_embeddings", defaults.max_positions, kMaxPositions),
          .norm_epsilon = static_cast<float>(config.positive("rms_norm_eps", 1e-6)),
          .tied = config.flag("tie_word_embeddings", false),
          .attention = attention,
          .rope_frequencies = read_rope_frequencies(config, attention.head_dim)};
}

ModelSpec make_llama_spec(const LlamaConfig& config) {
  return {.vocab_size = config.vocab_size,
          .hidden_size = static_cast<int>(config.attention.hidden),
          .max_positions = config.max_positions,
          .build = [config](Context& context) { return std::make_unique<Llama>(context, config); }};
}

ModelSpec read_llama(const Config& config) {
  LlamaConfig llama = read_llama_config(config, {});
  llama.attention.qkv_bias = llama.attention.output_bias = config.flag("attention_bias", false);
  llama.mlp_bias = config.flag("mlp_bias", false);
  return make_llama_spec(llama);
}

}  // namespace lockstep::models
