#include "engine/setup/remote_model.h"

#include <filesystem>

#include "base/error.h"
#include "weights/files/checkpoint.h"
#include "weights/files/model_folder.h"
#include "weights/hub/hub.h"
#include "weights/hub/hub_cache.h"
#include "worker/peers/agreement.h"

namespace lockstep::engine {
namespace {

// A cache may hold only some of a commit's files.
bool snapshot_has(const std::filesystem::path& folder, weights::ModelFiles files) {
  if (files == weights::ModelFiles::kAll)
    return !worker::attempt([&] { const weights::Checkpoint checkpoint(folder); });
  return std::filesystem::exists(folder / weights::kTokenizerFile);
}

std::string folder_on_this_host(const std::string& folder, weights::ModelFiles files,
                                const std::string& download_dir) {
  const std::string repo = weights::repo_of(folder);
  if (repo.empty() ? std::filesystem::is_directory(folder) : snapshot_has(folder, files))
    return folder;
  if (repo.empty())
    fail<ModelError>("this host has no folder {}; each needs it there, or give a hub name", folder);
  return std::filesystem::absolute(
      weights::resolve_model(repo, files, {weights::commit_of(folder)}, download_dir));
}

}  // namespace

void find_folders_on_this_host(EngineOptions& resolved) {
  using weights::ModelFiles;
  const bool is_dummy = resolved.load_format == LoadFormat::kDummy;
  const ModelFiles files = is_dummy ? ModelFiles::kConfigAndTokenizer : ModelFiles::kAll;
  resolved.model = folder_on_this_host(resolved.model, files, resolved.download_dir);
  if (resolved.tokenizer.empty()) return;
  resolved.tokenizer =
      folder_on_this_host(resolved.tokenizer, ModelFiles::kTokenizer, resolved.download_dir);
}

}  // namespace lockstep::engine
