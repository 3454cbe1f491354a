#include "models/families/family.h"

namespace lockstep::models {
namespace {

ModelSpec read_llama(const Config& config) { return make_spec(read_llama_config(config)); }

}  // namespace

Family llama_family() {
  return {.architecture = "LlamaForCausalLM", .model_type = "llama", .read = read_llama};
}

}  // namespace lockstep::models
