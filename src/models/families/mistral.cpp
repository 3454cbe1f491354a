#include "models/families/family.h"

namespace lockstep::models {
namespace {

// Llama with other defaults, never a bias, and a sliding window unless that is null.
ModelSpec read_mistral(const Config& config) {
  LlamaConfig mistral(config, {.max_positions = 131072, .kv_heads = 8});
  if (config.has("layer_types")) {
    read_windows(config, mistral, 4096, [](int) { return true; });
  } else {
    read_common_window(config, mistral, 4096);
  }
  return make_spec(mistral);
}

// Mistral with experts in every layer.
ModelSpec read_mixtral(const Config& config) {
  LlamaConfig mixtral(
      config, {.max_positions = 131072, .kv_heads = 8, .norm_epsilon = 1e-5, .rope = {1e6}});
  read_common_window(config, mixtral, std::nullopt);
  mixtral.experts = read_experts(config, config.size("num_local_experts"), mixtral.mlp.width);
  mixtral.experts.route.normalises = true;
  mixtral.has_experts = [](int) { return true; };
  return make_spec(mixtral);
}

}  // namespace

Family mistral_family() {
  return {.architecture = "MistralForCausalLM", .model_type = "mistral", .read = read_mistral};
}

// transformers gives this class to a Mistral that has layer_types.
Family ministral_family() {
  return {.architecture = "MinistralForCausalLM", .model_type = "ministral", .read = read_mistral};
}

Family mixtral_family() {
  // Its files and transformers' modules have different names for these.
  const std::vector<weights::Rename> renames = {
      {"block_sparse_moe.gate.weight", "mlp.gate.weight"},
      {"block_sparse_moe.experts.*.w1.weight", "mlp.experts.*.gate_proj.weight"},
      {"block_sparse_moe.experts.*.w3.weight", "mlp.experts.*.up_proj.weight"},
      {"block_sparse_moe.experts.*.w2.weight", "mlp.experts.*.down_proj.weight"}};
  return {.architecture = "MixtralForCausalLM",
          .model_type = "mixtral",
          .read = read_mixtral,
          .names = {.renames = renames}};
}

}  // namespace lockstep::models
