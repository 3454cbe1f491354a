#include "models/families/family.h"

namespace lockstep::models {
namespace {

// In spite of its name, no_rope_layers has 1 for the layers that rotate.
std::vector<int64_t> read_rotating_layers(const Config& config, int layers) {
  std::vector<int64_t> rotates = config.unrecorded().integers("no_rope_layers");
  const int interval = config.unrecorded().size("no_rope_layer_interval", 4);
  for (int layer = 0; !config.has("no_rope_layers") && layer < layers; ++layer)
    rotates.push_back((layer + 1) % interval != 0 ? 1 : 0);
  if (std::ssize(rotates) < layers)
    fail<InvalidArgument>("no_rope_layers has {} entries, but num_hidden_layers is {}",
                          rotates.size(), layers);
  config.record("no_rope_layers", rotates);
  return rotates;
}

// Llama, but every fourth layer has no rope.
ModelSpec read_smollm3(const Config& config) {
  LlamaConfig smol(config, {.max_positions = 32768, .kv_heads = 4, .tied = true, .rope = {2e6}});
  smol.read_attention_bias(config);
  smol.mlp.has_bias = config.flag("mlp_bias", false);
  smol.rotates = [rotates = read_rotating_layers(config, smol.layers)](int layer) {
    return rotates[layer] != 0;
  };
  const bool uses_window =
      config.unrecorded().flag("use_sliding_window", false) && config.has("sliding_window");
  read_windows(config, smol, std::nullopt,
               [&](int layer) { return uses_window && !smol.rotates(layer); });
  if (smol.window > 0 && !uses_window)
    fail<InvalidArgument>("layer_types has sliding_attention, but use_sliding_window is not set");
  return make_spec(smol);
}

}  // namespace

Family smollm3_family() {
  return {.architecture = "SmolLM3ForCausalLM", .model_type = "smollm3", .read = read_smollm3};
}

}  // namespace lockstep::models
