#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

#include "lockstep/adapters.h"

namespace lockstep::weights {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

/// Throws ModelError.
std::string read_adapter_config(const std::filesystem::path& folder);

/// What PEFT's save_pretrained() wrote, in memory.
class AdapterFolder {
 public:
  /// Throws ModelError.
  explicit AdapterFolder(const std::filesystem::path& folder);
  AdapterFolder(const AdapterFolder&) = delete;
  AdapterFolder& operator=(const AdapterFolder&) = delete;

  AdapterTensors adapter() const { return {config_json_, tensors_}; }

 private:
  std::string config_json_;
  std::vector<std::vector<std::byte>> values_;
  std::vector<NamedTensor> tensors_;
};

}  // namespace lockstep::weights
