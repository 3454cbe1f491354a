#pragma once

#include <string>

#include "lockstep/options.h"

namespace lockstep::engine {

/// What the platform "auto" stands for: "cuda" if a GPU can run these options, or else "cpu". It
/// logs the choice and its reason. The model must be a folder.
std::string choose_platform(const EngineOptions& options);

/// Logs a line if the options ask for the CPU on a host with an NVIDIA GPU. It doesn't start CUDA.
void point_out_gpu(const EngineOptions& options);

}  // namespace lockstep::engine
