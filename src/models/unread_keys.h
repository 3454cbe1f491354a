#pragma once

#include <string>
#include <vector>

#include "models/common/config.h"

namespace lockstep::models {

/// Judges the keys that a model's family has not read. Throws InvalidArgument, naming the key, for
/// one with which transformers or the model's own code may compute something else. Returns those
/// that are not known at all.
std::vector<std::string> check_unread_keys(const Config& config, int max_positions);

}  // namespace lockstep::models
