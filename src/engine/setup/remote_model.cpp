#include "engine/setup/remote_model.h"

#include <filesystem>

#include "base/error.h"
#include "weights/files/checkpoint.h"
#include "weights/hub/hub.h"
#include "weights/hub/hub_cache.h"
#include "worker/peers/agreement.h"

namespace lockstep::engine {

RemoteModel RemoteModel::of(const EngineOptions& resolved) {
  return {weights::repo_of(resolved.model), weights::commit_of(resolved.model)};
}

void RemoteModel::find(EngineOptions& resolved) const {
  using weights::ModelFiles;
  const bool has_folder = std::filesystem::is_directory(resolved.model);
  if (repo.empty()) {
    if (has_folder) return;
    fail<ModelError>("this host has no folder {}; each needs the model there, or give a hub name",
                     resolved.model);
  }
  // A cache may hold only some of a commit's files.
  const bool is_dummy = resolved.load_format == LoadFormat::kDummy;
  const auto open_weights = [&] { const weights::Checkpoint checkpoint(resolved.model); };
  if (has_folder && (is_dummy || !worker::attempt(open_weights))) return;
  const ModelFiles files = is_dummy ? ModelFiles::kConfigAndTokenizer : ModelFiles::kAll;
  resolved.model = std::filesystem::absolute(weights::resolve_model(repo, files, {commit}));
}

}  // namespace lockstep::engine
