#pragma once

#include <algorithm>
#include <string>

#include "lockstep/plugin/platform.h"

namespace lockstep::cli {

/// The platform of a plan. "auto" is one of two, which the kernel set tells apart.
inline std::string chosen_platform(const EngineOptions& options, const EnginePlan& plan) {
  if (options.platform != "auto") return options.platform;
  const std::vector<std::string> cpu_sets = make_cpu_platform({.name = "cpu"})->kernel_sets();
  return std::ranges::count(cpu_sets, plan.kernel_set) > 0 ? "cpu" : "cuda";
}

}  // namespace lockstep::cli
