#pragma once

#include "models/config.h"
#include "models/model.h"

namespace lockstep::models {

/// SmolVLM: a SigLIP encoder, a connector, and Llama.
ModelSpec read_idefics3(const Config& config);

}  // namespace lockstep::models
