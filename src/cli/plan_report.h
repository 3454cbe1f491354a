#pragma once

#include <span>

#include "base/json/json.h"
#include "lockstep/info.h"

/// What `lockstep info` prints of one plan, and of the layouts of some devices.
namespace lockstep::cli {

Json plan_json(const EnginePlan& plan, const EngineOptions& options);
std::string plan_text(const EnginePlan& plan, const EngineOptions& options);

Json layouts_json(std::span<const LayoutPlan> layouts, const EngineOptions& options);
std::string layouts_text(std::span<const LayoutPlan> layouts);

}  // namespace lockstep::cli
