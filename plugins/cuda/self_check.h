#pragma once

#include <lockstep/plugin/platform.h>

#include <optional>
#include <string>

namespace lockstep::gpu {

/// Runs a small decoder layer and the sampler. They must come close to the built-in platform, and
/// give a token the same bits alone as among many. Returns what is wrong, if anything.
std::optional<std::string> find_fault(Platform& platform);

}  // namespace lockstep::gpu
