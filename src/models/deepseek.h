#pragma once

#include "models/config.h"
#include "models/model.h"

namespace lockstep::models {

/// Latent attention, and shared experts beside those that a softmax chooses.
ModelSpec read_deepseek_v2(const Config& config);

/// V2 with biased sigmoid routing and a multi-token-prediction layer.
ModelSpec read_deepseek_v3(const Config& config);

}  // namespace lockstep::models
