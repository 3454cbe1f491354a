#pragma once

#include <vector>

#include "models/config.h"

namespace lockstep::models {

/// The head_dim / 2 rotary frequencies, from `rope_parameters` or the older `rope_theta` and
/// `rope_scaling`. Throws InvalidArgument for a kind of scaling that is not supported.
std::vector<float> read_rope_frequencies(const Config& config, int head_dim);

}  // namespace lockstep::models
