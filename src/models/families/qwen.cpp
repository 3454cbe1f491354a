#include <algorithm>

#include "base/error.h"
#include "models/families/family.h"

namespace lockstep::models {
namespace {

constexpr int kQwenPositions = 32768;

[[noreturn]] void refuse_sliding_window() {
  fail<InvalidArgument>("sliding-window attention is not supported");
}

// Published configs give a sliding_window, and then switch it off.
void check_layer_types(const Config& config, int layers) {
  config.integers("sliding_window");
  const std::vector<std::string> types = config.texts("layer_types");
  const std::vector<int64_t> first_sliding = config.integers("max_window_layers");
  bool slides =
      std::ranges::any_of(types, [](const auto& type) { return type != "full_attention"; });
  if (types.empty() && config.flag("use_sliding_window", false)) {
    slides = first_sliding.empty() || first_sliding[0] < layers;
  }
  if (slides) refuse_sliding_window();
}

LlamaConfig read_qwen3_config(const Config& config, std::optional<int> default_head_dim) {
  LlamaConfig qwen(config, {kQwenPositions, default_head_dim});
  check_layer_types(config.unrecorded(), qwen.layers);
  qwen.read_attention_bias(config);
  qwen.heads().qk_norm_epsilon = qwen.norm_epsilon;
  return qwen;
}

// Llama with biases on the queries, keys and values.
ModelSpec read_qwen2(const Config& config) {
  LlamaConfig qwen(config, {kQwenPositions});
  check_layer_types(config.unrecorded(), qwen.layers);
  qwen.heads().qkv_bias = true;
  return make_spec(qwen);
}

// Llama with a norm on each query and key head.
ModelSpec read_qwen3(const Config& config) { return make_spec(read_qwen3_config(config, 128)); }

// Qwen3 with experts.
ModelSpec read_qwen3_moe(const Config& config) {
  LlamaConfig qwen = read_qwen3_config(config, std::nullopt);
  if (config.flag("use_sliding_window", false)) refuse_sliding_window();
  const char* key = config.has("num_experts") ? "num_experts" : "num_local_experts";
  const int count = config.unrecorded().size(key);
  config.record("num_experts", count);
  qwen.experts = read_experts(config, count, config.size("moe_intermediate_size"));
  qwen.experts.route.normalises = config.flag("norm_topk_prob", false);
  qwen.has_experts = [step = config.size("decoder_sparse_step", 1),
                      dense = config.integers("mlp_only_layers")](int layer) {
    return (layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0;
  };
  return make_spec(qwen);
}

}  // namespace

Family qwen2_family() {
  return {.architecture = "Qwen2ForCausalLM", .model_type = "qwen2", .read = read_qwen2};
}

Family qwen3_family() {
  return {.architecture = "Qwen3ForCausalLM", .model_type = "qwen3", .read = read_qwen3};
}

Family qwen3_moe_family() {
  return {.architecture = "Qwen3MoeForCausalLM", .model_type = "qwen3_moe", .read = read_qwen3_moe};
}

}  // namespace lockstep::models
