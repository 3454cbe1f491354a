#pragma once

#include "models/common/config.h"
#include "weights/table/quantization_config.h"

namespace lockstep::models {

/// Reads a config's quantization_config, if it has one. Throws InvalidArgument for a key or a value
/// that it cannot honour.
weights::QuantizationConfig read_quantization(const Config& config);

}  // namespace lockstep::models
