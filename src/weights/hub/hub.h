#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>

namespace lockstep::weights {

/// How much of a model is needed. Both kinds of config count as kConfig. The last two are of a
/// PEFT adapter, which has none of a model's files, and kTokenizer may be all that a repository
/// has.
enum class ModelFiles { kTokenizer, kConfig, kConfigAndTokenizer, kAll, kAdapterConfig, kAdapter };

struct HubSettings {
  std::string endpoint = "https://huggingface.co";
  std::filesystem::path cache;
  std::string token;
  bool offline = false;
  bool progress_bars = true;
  long lookup_timeout_seconds = 10;
  long download_timeout_seconds = 10;
  std::chrono::milliseconds first_retry_delay{500};  ///< It doubles with each retry.
  /// For the rate limit, which counts requests over five minutes.
  std::chrono::seconds longest_wait{600};

  /// From the variables that huggingface_hub reads; see docs/reference/hub.md.
  static HubSettings from_environment();
};

/// When the cache may stand in for a branch or tag although the hub has not confirmed its commit.
enum class Unconfirmed : uint8_t { kIfOfflineOrHubFails, kIfOffline, kNever };

struct Revision {
  std::string name = "main";  ///< A branch, a tag or a commit.
  Unconfirmed use_cache = Unconfirmed::kIfOfflineOrHubFails;
};

/// The folder of a model. A folder is returned as it is; anything else must be a hub name, whose
/// files are fetched into `download_dir`, or else the standard hub cache. Optional files that the
/// model lacks stay absent. Throws ModelError.
std::filesystem::path resolve_model(const std::string& name, ModelFiles files,
                                    const Revision& revision = {},
                                    const std::string& download_dir = "");

/// The same for a hub name, with given settings.
std::filesystem::path fetch_model(const std::string& name, ModelFiles files,
                                  const Revision& revision, const HubSettings& settings);

}  // namespace lockstep::weights
