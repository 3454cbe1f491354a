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

/// For plans alone: the traits of the platform "cuda", with the sizes of the CPU's.
std::unique_ptr<Platform> make_gpu_stand_in();

std::vector<std::string> platform_names();

Roofline measure_cpu(int threads, Dtype matrices);

}  // namespace lockstep::engine
