#include "base/error.h"
#include "models/families/family.h"

namespace lockstep::models {
namespace {

// The check of unread keys is not enough here: Mistral has a window when the key is absent, and
// use_sliding_window does not switch it off.
void check_mistral_window(const Config& config, int max_positions) {
  constexpr int kDefaultWindow = 4096;
  if (config.is_set_to_null("sliding_window")) return;
  const int window = config.size("sliding_window", kDefaultWindow, kPositionLimit);
  if (window >= max_positions) return;
  fail<InvalidArgument>(
      "sliding_window is {}{}, less than the model's {} positions, and sliding-window attention is "
      "not supported",
      window, config.has("sliding_window") ? "" : " by default", max_positions);
}

// Llama with other defaults, and never a bias.
ModelSpec read_mistral(const Config& config) {
  ModelSpec spec = make_spec(LlamaConfig(config, {.max_positions = 131072, .kv_heads = 8}));
  check_mistral_window(config.unrecorded(), spec.max_positions);
  return spec;
}

}  // namespace

Family mistral_family() {
  return {.architecture = "MistralForCausalLM", .model_type = "mistral", .read = read_mistral};
}

}  // namespace lockstep::models
