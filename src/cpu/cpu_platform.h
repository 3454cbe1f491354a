#pragma once

#include <memory>

#include "lockstep/plugin/platform.h"

namespace lockstep::cpu {

std::unique_ptr<Platform> make_platform(const PlatformOptions& options);

}  // namespace lockstep::cpu
