#pragma once

#include "models/config.h"
#include "models/model.h"

namespace lockstep::models {

/// Llama with biases on the queries, keys and values.
ModelSpec read_qwen2(const Config& config);

/// Llama with a norm on each query and key head.
ModelSpec read_qwen3(const Config& config);

/// Qwen3 with experts.
ModelSpec read_qwen3_moe(const Config& config);

}  // namespace lockstep::models
