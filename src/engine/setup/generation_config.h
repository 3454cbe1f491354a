#pragma once

#include <filesystem>
#include <string>

#include "base/json/json.h"
#include "lockstep/request.h"

namespace lockstep::engine {

/// The sampling settings that a model's authors chose. Any thread may use it.
class ModelSampling {
 public:
  /// Logs them. A file that cannot be followed fails only the requests that would follow it.
  ModelSampling(const std::filesystem::path& folder, GenerationConfig scope);

  /// See Engine::default_params().
  SamplingParams apply(bool is_chat, SamplingParams params) const;
  /// Throws ModelError, naming the setting, if an update's folder has others than those in use.
  void check_same(const std::filesystem::path& folder) const;

 private:
  GenerationConfig scope_;
  Json::Object settings_;  // By the names of SamplingParams.
  std::string refusal_;
};

}  // namespace lockstep::engine
