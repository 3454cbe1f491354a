#include "models/families/family.h"

namespace lockstep::models {
namespace {

// Llama with biases everywhere, attention sinks, a short window in every other layer, and experts
// whose activation is clamped.
ModelSpec read_gpt_oss(const Config& config) {
  static const Json kYarn = Json::parse(
      R"({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096})");
  LlamaConfig oss(config, {.max_positions = 131072,
                           .head_dim = 64,
                           .kv_heads = 8,
                           .norm_epsilon = 1e-5,
                           .rope = {.theta = 150000, .parameters = &kYarn}});
  oss.read_attention_bias(config, true);
  oss.heads().has_sinks = true;
  read_windows(config, oss, 128, [](int layer) { return layer % 2 == 0; });
  oss.experts = read_experts(config, config.size("num_local_experts"), oss.mlp.width);
  oss.experts.router_name = "router";
  oss.experts.has_bias = true;
  oss.experts.route.normalises = true;  // The same as its softmax over the chosen logits.
  oss.experts.clamp = {static_cast<float>(config.positive("swiglu_alpha", 1.702)),
                       static_cast<float>(config.positive("swiglu_limit", 7))};
  oss.has_experts = [](int) { return true; };
  ModelSpec spec = make_spec(oss);
  spec.expert_layout = weights::ExpertLayout::kInterleaved;
  return spec;
}

}  // namespace

Family gpt_oss_family() {
  return {.architecture = "GptOssForCausalLM",
          .model_type = "gpt_oss",
          .read = read_gpt_oss,
          .names = {.never_quantized = {".router.weight"}}};
}

}  // namespace lockstep::models
