#include "models/qwen.h"

#include <algorithm>

#include "base/error.h"
#include "models/llama.h"

namespace lockstep::models {
namespace {

constexpr int kMaxPositions = 32768;

// Published configs give a sliding_window, and then switch it off.
void refuse_sliding_window(const Config& config, int layers) {
  const std::vector<std::string> types = config.texts("layer_types");
  const std::vector<int64_t> first_sliding = config.integers("max_window_layers");
  bool slides =
      std::ranges::any_of(types, [](const auto& type) { return type != "full_attention"; });
  if (types.empty() && config.flag("use_sliding_window", false)) {
    slides = first_sliding.empty() || first_sliding[0] < layers;
  }
  if (slides) fail<InvalidArgument>("sliding-window attention is not supported");
}

}  // namespace

ModelSpec read_qwen2(const Config& config) {
  LlamaConfig qwen = read_llama_config(config, {.max_positions = kMaxPositions});
  refuse_sliding_window(config, qwen.layers);
  qwen.attention.qkv_bias = true;
  return make_llama_spec(qwen);
}

ModelSpec read_qwen3(const Config& config) {
  LlamaConfig qwen = read_llama_config(config, {.max_positions = kMaxPositions, .head_dim = 128});
  refuse_sliding_window(config, qwen.layers);
  qwen.attention.qkv_bias = qwen.attention.output_bias = config.flag("attention_bias", false);
  qwen.attention.qk_norm_epsilon = qwen.norm_epsilon;
  return make_llama_spec(qwen);
}

}  // namespace lockstep::models
