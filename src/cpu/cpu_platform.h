#pragma once

#include <memory>

#include "lockstep/plugin/platform.h"

namespace lockstep::cpu {

std::unique_ptr<Platform> make_platform(const PlatformOptions& options);

/// Measures the best kernel set, for matrices of that dtype.
Roofline measure_roofline(int threads, Dtype dtype);

}  // namespace lockstep::cpu
