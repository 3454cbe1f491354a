#include "models/families/family.h"

namespace lockstep::models {
namespace {

// Llama with its norms after each block, and one over all queries and one over all keys.
LlamaConfig read_olmo(const Config& config, bool reads_own_rope) {
  LlamaConfig olmo(config, {.norm_epsilon = 1e-5, .reads_own_rope = reads_own_rope});
  olmo.norms = Norms::kAfter;
  olmo.read_attention_bias(config);
  olmo.heads().qk_norm = olmo.norm;
  olmo.heads().norms_all_heads = true;
  return olmo;
}

ModelSpec read_olmo2(const Config& config) { return make_spec(read_olmo(config, false)); }

// Three layers of four have a window, and a rope that is never scaled.
ModelSpec read_olmo3(const Config& config) {
  constexpr double kTheta = 500000;
  LlamaConfig olmo = read_olmo(config, true);
  // transformers gives such a theta to the full layers alone, and vLLM to all.
  if (!config.has("rope_parameters") &&
      config.unrecorded().positive("rope_theta", kTheta) != kTheta)
    fail<InvalidArgument>(
        "rope_theta is ambiguous here; give one for each type of layer in rope_parameters");
  olmo.read_ropes(config, kTheta, kTheta);
  read_windows(config, olmo, 4096, [](int layer) { return (layer + 1) % 4 != 0; });
  return make_spec(olmo);
}

}  // namespace

Family olmo2_family() {
  return {.architecture = "Olmo2ForCausalLM", .model_type = "olmo2", .read = read_olmo2};
}

Family olmo3_family() {
  return {.architecture = "Olmo3ForCausalLM", .model_type = "olmo3", .read = read_olmo3};
}

}  // namespace lockstep::models
