#include "models/qwen.h"

#include <algorithm>

#include "base/error.h"
#include "models/llama.h"

namespace lockstep::models {
namespace {

constexpr int kMaxPositions = 32768;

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
  LlamaConfig qwen(config, {kMaxPositions, default_head_dim});
  check_layer_types(config.unrecorded(), qwen.layers);
  qwen.read_attention_bias(config);
  qwen.heads().qk_norm_epsilon = qwen.norm_epsilon;
  return qwen;
}

}  // namespace

ModelSpec read_qwen2(const Config& config) {
  LlamaConfig qwen(config, {kMaxPositions});
  check_layer_types(config.unrecorded(), qwen.layers);
  qwen.heads().qkv_bias = true;
  return make_spec(qwen);
}

ModelSpec read_qwen3(const Config& config) { return make_spec(read_qwen3_config(config, 128)); }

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

}  // namespace lockstep::models
