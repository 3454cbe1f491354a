

#include "models/families/family.h"

namespace lockstep::models {
namespace {

constexpr int kQwenPositions = 32768;

constexpr int kQwenWindow = 4096;

// Published configs give a sliding_window, and then switch it off.
bool uses_window(const Config& config) {
  config.unrecorded().integers("sliding_window");
  return config.unrecorded().flag("use_sliding_window", false) &&
         !config.is_set_to_null("sliding_window");
}

void read_qwen_windows(const Config& config, DecoderConfig& qwen) {
  const int first = config.unrecorded().count("max_window_layers", 28);
  const bool slides = uses_window(config);
  read_windows(config, qwen, kQwenWindow, [&](int layer) { return slides && layer >= first; });
  if (qwen.window > 0 && !slides)
    fail<InvalidArgument>("layer_types has sliding_attention, but use_sliding_window is not set");
}

LlamaConfig read_qwen3_config(const Config& config, std::optional<int> default_head_dim) {
  LlamaConfig qwen(config, {kQwenPositions, default_head_dim});
  qwen.read_attention_bias(config);
  qwen.heads().qk_norm = qwen.norm;
  return qwen;
}

// Llama with biases on the queries, keys and values.
ModelSpec read_qwen2(const Config& config) {
  LlamaConfig qwen(config, {kQwenPositions});
  read_qwen_windows(config, qwen);
  qwen.heads().qkv_bias = true;
  return make_spec(qwen);
}

// Llama with a norm on each query and key head.
ModelSpec read_qwen3(const Config& config) {
  LlamaConfig qwen = read_qwen3_config(config, 128);
  read_qwen_windows(config, qwen);
  return make_spec(qwen);
}

// Qwen3 with experts.
ModelSpec read_qwen3_moe(const Config& config) {
  LlamaConfig qwen = read_qwen3_config(config, std::nullopt);
  config.flag("use_sliding_window", false);
  if (uses_window(config)) read_common_window(config, qwen, kQwenWindow);
  const char* key = config.has("num_experts") ? "num_experts" : "num_local_experts";
  const int count = config.unrecorded().size(key);
  config.record("num_experts", count);
  qwen.experts = read_experts(config, count, config.size("moe_intermediate_size"));
  qwen.experts.route.normalises = config.flag("norm_topk_prob", false);
  qwen.has_experts = read_sparse_layers(config);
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
