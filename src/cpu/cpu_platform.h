#pragma once

#include <memory>

#include "lockstep/plugin/platform.h"

namespace lockstep::cpu {

/// With other traits it can stand in for another platform in a plan.
std::unique_ptr<Platform> make_platform(const PlatformOptions& options,
                                        PlatformTraits traits = {.keeps_same_bits = true,
                                                                 .has_fp8_kv = true});

/// Measures the best kernel set, for matrices of that dtype.
Roofline measure_roofline(int threads, Dtype dtype);

}  // namespace lockstep::cpu
