#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/info.h"
#include "lockstep/plugin/platform.h"

namespace lockstep::engine {

inline constexpr const char* kCudaPlatform = "cuda";
inline constexpr const char* kNoCudaPlugin =
    "this build lacks the plugin cuda, which is built where CMake finds nvcc";

/// The built-in platform or a plugin's. An unknown name is an InvalidArgument that lists the known.
std::unique_ptr<Platform> make_platform(const PlatformOptions& options);

std::vector<std::string> platform_names();

Roofline measure_cpu(int threads, Dtype matrices);

}  // namespace lockstep::engine
