#pragma once

#include "models/config.h"
#include "models/model.h"

namespace lockstep::models {

/// Llama with experts in every layer, and four constant factors.
ModelSpec read_granite_moe(const Config& config);

}  // namespace lockstep::models
