#include "models/families/family.h"

namespace lockstep::models {
namespace {

// GLM-4.5: Llama's attention with half of each head rotated, and DeepSeek-V3's experts and
// prediction layer.
ModelSpec read_glm4_moe(const Config& config) {
  LlamaConfig glm(
      config,
      {.max_positions = 131072, .kv_heads = 8, .norm_epsilon = 1e-5, .rope = {.share = 0.5}});
  glm.heads().qkv_bias = config.flag("attention_bias", false);
  if (config.flag("use_qk_norm", false)) glm.heads().qk_norm = glm.norm;
  glm.experts =
      read_experts(config, config.size("n_routed_experts"), config.size("moe_intermediate_size"));
  read_shared_experts(config, glm.experts, 1);
  read_biased_routing(config, glm.experts, 1);
  glm.experts.route.scale = static_cast<float>(config.positive("routed_scaling_factor", 1));
  glm.has_experts = [dense = config.count("first_k_dense_replace", 1)](int layer) {
    return layer >= dense;
  };
  glm.prediction_layers = read_prediction_layers(config);
  return make_spec(glm);
}

}  // namespace

Family glm4_moe_family() {
  return {.architecture = "Glm4MoeForCausalLM", .model_type = "glm4_moe", .read = read_glm4_moe};
}

}  // namespace lockstep::models
