#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace lockstep::weights {

/// How much of a model is needed. Both kinds of config count as kConfig. kAdapter is all of a
/// PEFT adapter, which has none of a model's files.
enum class ModelFiles { kConfig, kConfigAndTokenizer, kAll, kAdapter };

struct HubSettings {
  std::string endpoint = "https://huggingface.co";
  std::filesystem::path cache;
  std::string token;
  bool offline = false;
  bool progress_bars = true;
  long lookup_timeout_seconds = 10;
  long download_timeout_seconds = 10;
  std::chrono::milliseconds first_retry_delay{500};  ///< It doubles with each retry.

  /// From the variables that huggingface_hub reads; see docs/hub.md.
  static HubSettings from_environment();
};

/// The folder of a model. A folder is returned as it is; anything else must be a hub name, whose
/// files are fetched into the standard hub cache. Optional files that the model lacks stay absent.
/// Throws ModelError.
std::filesystem::path resolve_model(const std::string& name, ModelFiles files);

/// The same for a hub name, with given settings.
std::filesystem::path fetch_model(const std::string& name, ModelFiles files,
                                  const HubSettings& settings);

}  // namespace lockstep::weights
