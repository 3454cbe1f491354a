#include "models/families/family.h"

namespace lockstep::models {
namespace {

// Phi-3 and Phi-4: Llama with stacked matrices, and perhaps a window, a partial rope or LongRoPE.
ModelSpec read_phi3(const Config& config) {
  LlamaConfig phi(config, {.max_positions = 4096,
                           .norm_epsilon = 1e-5,
                           .rope = {.share = 1, .long_rope_context = 4096}});
  for (const char* key : {"attention_bias", "mlp_bias", "lm_head_bias"}) {
    if (config.unrecorded().flag(key, false))
      fail<InvalidArgument>("{} is set, but this architecture has no biases", key);
  }
  phi.heads().stacks_qkv = true;
  phi.mlp.gate_up_name = "gate_up_proj";
  read_common_window(config, phi, std::nullopt);
  return make_spec(phi);
}

}  // namespace

Family phi3_family() {
  return {.architecture = "Phi3ForCausalLM", .model_type = "phi3", .read = read_phi3};
}

}  // namespace lockstep::models
