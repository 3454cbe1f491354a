#pragma once

#include <filesystem>

#include "models/common/model_spec.h"
#include "weights/table/names.h"

namespace lockstep::models {

/// Throws ModelError, naming what is unknown, unsupported or inconsistent. `overrides` is
/// EngineOptions::hf_overrides.
ModelSpec read_model_spec(const std::filesystem::path& folder, const std::string& overrides = "");

/// The rules of all families together. A digest has no model to choose a family by, and an engine
/// must read a name as a digest does.
weights::NameRules name_rules(weights::ExpertLayout experts = weights::ExpertLayout::kStacked);

}  // namespace lockstep::models
