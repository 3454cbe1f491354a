#include "models/families/family.h"

namespace lockstep::models {
namespace {

// Llama with experts in every layer, and four constant factors.
ModelSpec read_granite_moe(const Config& config) {
  const auto factor = [&](const char* key) { return static_cast<float>(config.positive(key, 1)); };
  LlamaConfig granite(config, {});
  granite.read_attention_bias(config);
  granite.heads().scale = factor("attention_multiplier");
  granite.embedding_scale = factor("embedding_multiplier");
  granite.residual_scale = factor("residual_multiplier");
  granite.logit_scale = 1 / factor("logits_scaling");

  granite.experts = read_experts(config, config.size("num_local_experts"), granite.mlp_width);
  granite.experts.block_name = "block_sparse_moe";
  granite.experts.router_name = "router";
  granite.experts.route.normalises = true;  // The same as its softmax over the chosen logits.
  granite.has_experts = [](int) { return true; };
  return make_spec(granite);
}

}  // namespace

Family granite_moe_family() {
  // Its files and transformers' modules have different names for these three.
  const std::vector<weights::Rename> renames = {
      {"block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"},
      {"block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"},
      {"block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"}};
  return {.architecture = "GraniteMoeForCausalLM",
          .model_type = "granitemoe",
          .read = read_granite_moe,
          .names = {.renames = renames, .never_int8 = {".router.weight"}}};
}

}  // namespace lockstep::models
