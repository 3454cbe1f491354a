#include <algorithm>

#include "models/families/family.h"

namespace lockstep::models {
namespace {

// Llama with four constant factors.
LlamaConfig read_granite_config(const Config& config) {
  const auto factor = [&](const char* key) { return static_cast<float>(config.positive(key, 1)); };
  LlamaConfig granite(config, {});
  granite.read_attention_bias(config);
  granite.heads().scale = factor("attention_multiplier");
  granite.embedding_scale = factor("embedding_multiplier");
  granite.residual_scale = factor("residual_multiplier");
  granite.logit_scale = 1 / factor("logits_scaling");

  return granite;
}

ModelSpec read_granite(const Config& config) {
  LlamaConfig granite = read_granite_config(config);
  granite.mlp.has_bias = config.flag("mlp_bias", false);
  return make_spec(granite);
}

// Granite 4's dense models have this class, but use neither its Mamba layers nor its experts.
ModelSpec read_granite4(const Config& config) {
  LlamaConfig granite = read_granite_config(config);
  const char* key = config.has("layers_block_type") ? "layers_block_type" : "layer_types";
  config.unrecorded().texts("layer_types");
  const std::vector<std::string> types = config.unrecorded().texts(key);
  const auto attends = [](const std::string& type) {
    return type == "attention" || type == "full_attention";
  };
  if (std::ssize(types) != granite.layers || !std::ranges::all_of(types, attends))
    fail<InvalidArgument>(
        "Mamba layers are not supported, so {} must have attention for every layer", key);
  if (config.count("num_local_experts", 8) > 0)
    fail<InvalidArgument>(
        "num_local_experts is not 0; only the dense models of this architecture are supported");
  const bool rotates = config.text("position_embedding_type", "nope") == "rope";
  granite.rotates = [rotates](int) { return rotates; };
  granite.mlp = {.hidden = granite.hidden,
                 .width = config.size("shared_intermediate_size", 1024),
                 .name = "shared_mlp",
                 .gate_up_name = "input_linear",
                 .down_name = "output_linear"};
  return make_spec(granite);
}

// With experts in every layer.
ModelSpec read_granite_moe(const Config& config) {
  LlamaConfig granite = read_granite_config(config);
  granite.experts = read_experts(config, config.size("num_local_experts"), granite.mlp.width);
  granite.experts.block_name = "block_sparse_moe";
  granite.experts.router_name = "router";
  granite.experts.route.normalises = true;  // The same as its softmax over the chosen logits.
  granite.has_experts = [](int) { return true; };
  return make_spec(granite);
}

}  // namespace

Family granite_family() {
  return {.architecture = "GraniteForCausalLM", .model_type = "granite", .read = read_granite};
}

Family granite4_family() {
  return {.architecture = "GraniteMoeHybridForCausalLM",
          .model_type = "granitemoehybrid",
          .read = read_granite4};
}

Family granite_moe_family() {
  // Its files and transformers' modules have different names for these three.
  const std::vector<weights::Rename> renames = {
      {"block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"},
      {"block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"},
      {"block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"}};
  return {.architecture = "GraniteMoeForCausalLM",
          .model_type = "granitemoe",
          .read = read_granite_moe,
          .names = {.renames = renames, .never_quantized = {".router.weight"}}};
}

}  // namespace lockstep::models
