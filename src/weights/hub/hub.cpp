#include "weights/hub/hub.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <functional>

#include "base/env.h"
#include "base/error.h"
#include "base/os/file.h"
#include "base/os/log.h"
#include "weights/files/adapter_folder.h"
#include "weights/files/checkpoint.h"
#include "weights/files/model_folder.h"
#include "weights/hub/hub_cache.h"
#include "weights/hub/hub_client.h"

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

// $NAME and ${NAME}. One that is not set stays as it is, as in huggingface_hub.
std::string expand_variables(std::string text) {
  const auto is_in_name = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  for (size_t at = text.find('$'); at != std::string::npos; at = text.find('$', at)) {
    const bool has_braces = text[at + 1] == '{';
    const size_t begin = at + (has_braces ? 2 : 1);
    size_t end = begin;
    while (is_in_name(text[end])) ++end;
    const char* value = std::getenv(text.substr(begin, end - begin).c_str());
    if (value == nullptr || (has_braces && text[end] != '}')) {
      ++at;
      continue;
    }
    text.replace(at, end - at + (has_braces ? 1 : 0), value);
    at += std::string_view(value).size();
  }
  return text;
}

fs::path expand_home(const std::string& path) {
  const bool in_home = path == "~" || path.starts_with("~/");
  return in_home ? env("HOME").value_or(".") + path.substr(1) : path;
}

fs::path path_from(const char* variable, const fs::path& fallback) {
  return expand_home(expand_variables(env(variable).value_or(fallback)));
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

bool is_revision(const std::string& name) {
  const fs::path parts(name);
  return !name.empty() && std::all_of(parts.begin(), parts.end(), [](const fs::path& part) {
    return is_plain_name(part.string());
  });
}

bool are_of_adapter(ModelFiles files) { return files >= ModelFiles::kAdapterConfig; }

// The one that a repository must have to be of that kind.
const char* first_of(ModelFiles files) {
  if (files == ModelFiles::kTokenizer) return kTokenizerFile;
  return are_of_adapter(files) ? kAdapterConfigFile : kConfigFile;
}

// Says whether the file is now in the snapshot.
using Obtain = std::function<bool(const std::string&)>;

std::optional<std::string> gather_weights(const fs::path& snapshot, const Obtain& obtain) {
  obtain(kAdapterConfigFile);  // Or the model would be served without it.
  std::optional<std::string> named = named_weights_file(snapshot);
  if (named && !obtain(*named)) return named;
  if (named && !is_shard_index(*named)) return std::nullopt;

  // If there are both, Checkpoint finds out whether one is stale.
  const std::string index = named.value_or(kShardIndexFile);
  const bool has_index = obtain(index);
  const bool has_single = !named && obtain(kWeightsFile);
  if (!has_index && !has_single) return fmt::format("{} or {}", kWeightsFile, kShardIndexFile);
  if (!has_index) return std::nullopt;
  for (const std::string& shard : shard_names(snapshot / index)) {
    if (!obtain(shard) && !has_single) return shard;
  }
  return std::nullopt;
}

// Calls `obtain` for each file that is of use, and returns the name of a required one that is
// missing. Small files come first, so that a snapshot with weights has all the rest.
std::optional<std::string> gather(ModelFiles files, const fs::path& snapshot,
                                  const Obtain& obtain) {
  if (!obtain(first_of(files))) return first_of(files);
  if (files == ModelFiles::kAdapterConfig) return std::nullopt;
  if (files == ModelFiles::kAdapter || files == ModelFiles::kTokenizer) {
    for (const char* file : kTextFiles) obtain(file);
    if (files == ModelFiles::kAdapter && !obtain(kAdapterWeightsFile)) return kAdapterWeightsFile;
    return std::nullopt;
  }
  obtain(kGenerationConfigFile);
  if (files == ModelFiles::kConfig) return std::nullopt;

  for (const char* file : kTextFiles) obtain(file);
  if (read_file(snapshot / kConfigFile).value_or("").find("\"vision_config\"") !=
      std::string::npos) {
    for (const char* file : kImageFiles) obtain(file);
  }
  return files == ModelFiles::kAll ? gather_weights(snapshot, obtain) : std::nullopt;
}

// What the cache alone has of a revision.
struct Cached {
  fs::path snapshot;
  std::optional<std::string> missing;  // A file that the model needs, or is known to have.
  std::set<std::string> unknown;       // Optional files that the hub was never asked for.
};

Cached find_cached(const RepoCache& cache, const std::string& revision, ModelFiles files) {
  const std::optional<std::string> commit = cache.find_commit(revision);
  if (!commit) return {.missing = fmt::format("the revision {}", revision)};
  Cached cached{cache.snapshot(*commit)};
  const auto required = gather(files, cached.snapshot, [&](const std::string& file) {
    if (cache.has(*commit, file)) return true;
    const std::optional<bool> exists = cache.exists_on_hub(*commit, file);
    if (!exists) cached.unknown.insert(file);
    if (exists.value_or(false)) cached.missing = file;
    return false;
  });
  if (required) cached.missing = required;
  return cached;
}

// Older versions of huggingface_hub leave no record of what a whole snapshot lacks.
fs::path use(const Cached& cached, const std::string& name) {
  if (!cached.unknown.empty()) {
    log::warning(
        "the cache cannot tell whether {} has these files, and goes without them: {}. One "
        "start that reaches the hub settles it",
        name, fmt::join(cached.unknown, ", "));
  }
  return cached.snapshot;
}

fs::path fetch_latest(const std::string& name, ModelFiles files, const std::string& revision,
                      const HubSettings& settings, const RepoCache& cache, bool have_fallback) {
  HubClient hub(name, settings);
  const char* first_file = first_of(files);
  const bool is_settled = is_commit(revision) && cache.has(revision, first_file);
  const std::string commit =
      is_settled ? revision : hub.find_commit(revision, first_file, /*retry=*/!have_fallback);
  const auto obtain = [&](const std::string& file) {
    if (cache.has(commit, file)) return true;
    if (!cache.exists_on_hub(commit, file).value_or(true)) return false;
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
  // Only a whole snapshot takes an older one's place, which offline jobs may depend on.
  const bool is_whole = files == ModelFiles::kAll || files == ModelFiles::kAdapter;
  if (is_whole || !cache.find_commit(revision)) cache.set_ref(revision, commit);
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

fs::path fetch_model(const std::string& name, ModelFiles files, const Revision& revision,
                     const HubSettings& settings) try {
  if (!is_revision(revision.name))
    fail<ModelError>("the revision \"{}\" is no branch, tag or commit", revision.name);
  const RepoCache cache(fs::absolute(settings.cache), name);
  const Cached cached = find_cached(cache, revision.name, files);
  const Unconfirmed use_cache =
      is_commit(revision.name) ? Unconfirmed::kIfOfflineOrHubFails : revision.use_cache;
  if (settings.offline && cached.missing) {
    fail<ModelError>("{} is not a folder, the cache {} lacks {}, and HF_HUB_OFFLINE is set", name,
                     settings.cache.string(), *cached.missing);
  }
  if (settings.offline && use_cache == Unconfirmed::kNever) {
    fail<ModelError>(
        "HF_HUB_OFFLINE is set, so the cached {} of {} may be stale; for an update, "
        "give a commit as the revision, or a folder",
        revision.name, name);
  }
  if (settings.offline) return use(cached, name);

  const bool has_fallback = !cached.missing && use_cache == Unconfirmed::kIfOfflineOrHubFails;
  try {
    return fetch_latest(name, files, revision.name, settings, cache, has_fallback);
  } catch (const ModelError& error) {
    if (!has_fallback) throw;
    log::warning("using the cached copy of {}: {}", name, error.what());
    return use(cached, name);
  }
} catch (const NetworkError& error) {
  fail<ModelError>("{} is not a folder, and cannot be fetched from {}", name, error.what());
} catch (const std::runtime_error& error) {
  throw ModelError(error.what());
}

fs::path resolve_model(const std::string& name, ModelFiles files, const Revision& revision,
                       const std::string& download_dir) {
  std::error_code error;
  const fs::file_status status = fs::status(name, error);
  if (fs::is_directory(status)) {
    if (revision.name == Revision().name) return name;
    fail<ModelError>("the revision is {}, but {} is a folder, which has none", revision.name, name);
  }
  const char* kind = are_of_adapter(files) ? "adapter" : "model";
  if (files == ModelFiles::kTokenizer) kind = "tokenizer";
  if (fs::exists(status)) fail<ModelError>("{} is a file; give the {}'s folder", name, kind);
  if (!is_hub_name(name)) {
    fail<ModelError>("cannot open the {}'s folder \"{}\": {}", kind, name, error.message());
  }
  HubSettings settings = HubSettings::from_environment();
  if (!download_dir.empty()) settings.cache = expand_home(download_dir);
  // Only a start may take the cache for the hub. Later, other calls queue up behind this one.
  if (revision.use_cache != Unconfirmed::kIfOfflineOrHubFails)
    settings.longest_wait = std::chrono::seconds(15);
  return fetch_model(name, files, revision, settings);
}

}  // namespace lockstep::weights
