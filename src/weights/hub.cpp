#include "weights/hub.h"

#include <algorithm>
#include <cctype>
#include <functional>

#include "base/env.h"
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "weights/adapter_folder.h"
#include "weights/checkpoint.h"
#include "weights/hub_cache.h"
#include "weights/hub_client.h"

namespace lockstep::weights {
namespace {

namespace fs = std::filesystem;

bool is_true(const char* variable) {
  std::string value = env(variable).value_or("");
  std::ranges::transform(value, value.begin(), [](unsigned char c) { return std::toupper(c); });
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

long seconds_from(const char* variable, long fallback) {
  constexpr long kLongest = 30000;  // libcurl refuses much more.
  const long value = std::strtol(env(variable).value_or("").c_str(), nullptr, 10);
  return value > 0 ? std::min(value, kLongest) : fallback;
}

fs::path path_from(const char* variable, const fs::path& fallback) {
  const std::string value = env(variable).value_or(fallback);
  const bool in_home = value == "~" || value.starts_with("~/");
  return in_home ? env("HOME").value_or(".") + value.substr(1) : value;
}

std::string read_token(const fs::path& token_file) {
  if (is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  std::optional<std::string> found = env("HF_TOKEN");
  if (!found) found = env("HUGGING_FACE_HUB_TOKEN");
  // In a shared HF_HOME the file may be somebody else's.
  if (!found && ::access(token_file.c_str(), R_OK) == 0) found = read_file(token_file);
  std::string token = found.value_or("");
  std::erase_if(token, [](unsigned char c) { return c <= ' '; });
  return token;
}

bool is_hub_name(std::string_view name) {
  const size_t slash = name.find('/');
  if (slash == std::string_view::npos) return is_plain_name(name);
  return is_plain_name(name.substr(0, slash)) && is_plain_name(name.substr(slash + 1));
}

// Calls `obtain` for each file that is needed; it says whether the file is now in `snapshot`.
// Returns the name of a required file that is not. Small files come first, so that a snapshot with
// weights has all the rest.
std::optional<std::string> gather(ModelFiles files, const fs::path& snapshot,
                                  const std::function<bool(const std::string&)>& obtain) {
  if (files == ModelFiles::kAdapter) {
    if (!obtain(kAdapterConfigFile)) return kAdapterConfigFile;
    if (!obtain(kAdapterWeightsFile)) return kAdapterWeightsFile;
    return std::nullopt;
  }
  if (!obtain("config.json")) return "config.json";
  obtain("generation_config.json");
  if (files == ModelFiles::kConfig) return std::nullopt;

  for (const char* file : {"tokenizer_config.json", "special_tokens_map.json",
                           "chat_template.jinja", "chat_template.json", "tokenizer.json"}) {
    obtain(file);
  }
  if (read_file(snapshot / "config.json").value_or("").find("\"vision_config\"") !=
      std::string::npos) {
    obtain("processor_config.json");
    obtain("preprocessor_config.json");
  }
  if (files == ModelFiles::kConfigAndTokenizer || obtain(kWeightsFile)) return std::nullopt;

  if (!obtain(kShardIndexFile)) return fmt::format("{} or {}", kWeightsFile, kShardIndexFile);
  for (const std::string& shard : shard_names(snapshot / kShardIndexFile)) {
    if (!obtain(shard)) return shard;
  }
  return std::nullopt;
}

// The snapshot that refs/main names, if it has all that is needed.
std::optional<fs::path> find_cached(const RepoCache& cache, ModelFiles files) {
  const std::optional<std::string> commit = cache.main_commit();
  if (!commit) return std::nullopt;
  const auto is_cached = [&](const std::string& file) { return cache.has(*commit, file); };
  if (gather(files, cache.snapshot(*commit), is_cached)) return std::nullopt;
  return cache.snapshot(*commit);
}

fs::path fetch_latest(const std::string& name, ModelFiles files, const HubSettings& settings,
                      const RepoCache& cache, bool have_fallback) {
  HubClient hub(name, settings);
  const std::string commit = hub.main_commit(/*retry=*/!have_fallback);
  const auto obtain = [&](const std::string& file) {
    if (cache.has(commit, file)) return true;
    if (cache.is_known_absent(commit, file)) return false;
    const std::optional<RemoteFile> remote = hub.describe(commit, file);
    if (!remote) {
      cache.mark_absent(commit, file);
      return false;
    }
    cache.add(commit, file, remote->etag, [&](PartialBlob& blob) { hub.download(*remote, blob); });
    return true;
  };
  if (const auto missing = gather(files, cache.snapshot(commit), obtain)) {
    fail<ModelError>("{} has no {} on the hub", name, *missing);
  }
  // Last, so that an update that breaks off leaves the older snapshot in use.
  cache.set_main_commit(commit);
  return cache.snapshot(commit);
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const fs::path home =
      path_from("HF_HOME", path_from("XDG_CACHE_HOME", "~/.cache") / "huggingface");
  HubSettings settings;
  settings.endpoint = env("HF_ENDPOINT").value_or(settings.endpoint);
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  settings.cache = path_from("HF_HUB_CACHE", path_from("HUGGINGFACE_HUB_CACHE", home / "hub"));
  settings.token = read_token(path_from("HF_TOKEN_PATH", home / "token"));
  settings.offline = is_true("HF_HUB_OFFLINE") || is_true("TRANSFORMERS_OFFLINE");
  settings.progress_bars = !is_true("HF_HUB_DISABLE_PROGRESS_BARS");
  settings.lookup_timeout_seconds =
      seconds_from("HF_HUB_ETAG_TIMEOUT", settings.lookup_timeout_seconds);
  settings.download_timeout_seconds =
      seconds_from("HF_HUB_DOWNLOAD_TIMEOUT", settings.download_timeout_seconds);
  return settings;
}

fs::path fetch_model(const std::string& name, ModelFiles files, const HubSettings& settings) try {
  const RepoCache cache(fs::absolute(settings.cache), name);
  const std::optional<fs::path> cached = find_cached(cache, files);
  if (settings.offline) {
    if (cached) return *cached;
    fail<ModelError>(
        "{} is neither a folder nor complete in the cache {}, and HF_HUB_OFFLINE is set", name,
        settings.cache.string());
  }
  try {
    return fetch_latest(name, files, settings, cache, cached.has_value());
  } catch (const ModelError& error) {
    if (!cached) throw;
    log::warning("using the cached copy of {}: {}", name, error.what());
    return *cached;
  }
} catch (const NetworkError& error) {
  fail<ModelError>("{} is not a folder, and cannot be fetched from {}", name, error.what());
} catch (const std::runtime_error& error) {
  throw ModelError(error.what());
}

fs::path resolve_model(const std::string& name, ModelFiles files) {
  std::error_code error;
  const fs::file_status status = fs::status(name, error);
  if (fs::is_directory(status)) return name;
  const char* kind = files == ModelFiles::kAdapter ? "adapter" : "model";
  if (fs::exists(status)) fail<ModelError>("{} is a file; give the {}'s folder", name, kind);
  if (!is_hub_name(name)) {
    fail<ModelError>("cannot open the {}'s folder \"{}\": {}", kind, name, error.message());
  }
  return fetch_model(name, files, HubSettings::from_environment());
}

}  // namespace lockstep::weights
