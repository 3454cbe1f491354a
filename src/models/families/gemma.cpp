#include <cmath>

#include "models/families/family.h"

namespace lockstep::models {
namespace {

// Null means none, and absent means the default.
float read_cap(const Config& config, const char* key, double fallback) {
  if (config.is_set_to_null(key) || (fallback == 0 && !config.has(key))) return 0;
  return static_cast<float>(config.positive(key, fallback));
}

// Llama with GELU, a scaled embedding, and norms around each block whose scales are centred on 0.
// The published configs leave out whatever has its default.
LlamaConfig read_gemma(const Config& config, int max_positions, int vocab_size,
                       bool reads_own_rope) {
  LlamaConfig gemma(config, {.max_positions = max_positions,
                             .head_dim = 256,
                             .kv_heads = 4,
                             .tied = true,
                             .is_gelu = true,
                             .reads_own_rope = reads_own_rope,
                             .vocab_size = vocab_size,
                             .heads = 8});
  if (config.unrecorded().flag("use_bidirectional_attention", false))
    fail<InvalidArgument>("use_bidirectional_attention is not supported");
  config.unrecorded().text("hidden_act", "");  // An older key, which hidden_activation overrides.
  gemma.norm.offset = 1;
  gemma.norms = Norms::kBoth;
  gemma.embedding_scale = static_cast<float>(std::sqrt(gemma.hidden));
  gemma.rounds_embedding_scale = true;
  gemma.read_attention_bias(config);
  gemma.heads().scale =
      static_cast<float>(1 / std::sqrt(config.positive("query_pre_attn_scalar", 256)));
  return gemma;
}

// Every other layer has a window, and scores and logits have soft caps.
ModelSpec read_gemma2(const Config& config) {
  LlamaConfig gemma = read_gemma(config, 8192, 256000, false);
  gemma.heads().soft_cap = read_cap(config, "attn_logit_softcapping", 50);
  gemma.logit_cap = read_cap(config, "final_logit_softcapping", 30);
  read_windows(config, gemma, 4096, [](int layer) { return layer % 2 == 0; });
  return make_spec(gemma);
}

// Five layers of six have a window and a rope of their own, and each query and key head a norm.
ModelSpec read_gemma3(const Config& config) {
  LlamaConfig gemma = read_gemma(config, 131072, 262208, true);
  if (config.has("attn_logit_softcapping"))
    fail<InvalidArgument>(
        "attn_logit_softcapping is not supported in Gemma 3, where transformers ignores it");
  gemma.logit_cap = read_cap(config, "final_logit_softcapping", 0);
  gemma.heads().qk_norm = gemma.norm;
  gemma.read_ropes(config, 1e6, config.unrecorded().positive("rope_local_base_freq", 1e4));
  const int pattern = config.unrecorded().size("sliding_window_pattern", 6);
  read_windows(config, gemma, 4096, [&](int layer) { return (layer + 1) % pattern != 0; });
  return make_spec(gemma);
}

}  // namespace

Family gemma2_family() {
  return {.architecture = "Gemma2ForCausalLM", .model_type = "gemma2", .read = read_gemma2};
}

Family gemma3_text_family() {
  return {.architecture = "Gemma3ForCausalLM", .model_type = "gemma3_text", .read = read_gemma3};
}

Family gemma3_family() {
  return gemma3_text_family().inside("Gemma3ForConditionalGeneration", "gemma3", /*tied=*/true);
}

}  // namespace lockstep::models
