#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/os/fd.h"

namespace lockstep::weights {

/// Whether a name from a user or a server is safe as one component of a path or URL.
bool is_plain_name(std::string_view name);

/// Whether a revision is a whole commit, which never moves.
bool is_commit(std::string_view revision);
/// The commit, if the folder is a snapshot in a hub cache. Otherwise empty.
std::string commit_of(const std::filesystem::path& folder);
/// The same for the name of its repository.
std::string repo_of(const std::filesystem::path& folder);

/// A download in progress. What has arrived stays on disk for the next try.
class PartialBlob {
 public:
  explicit PartialBlob(std::filesystem::path path);

  int64_t size() const { return size_; }
  void append(std::string_view bytes);
  void clear();
  /// Whether the content has the hash that `etag` is: SHA-256 for large files, Git's blob hash for
  /// the others. True for an etag of another form.
  bool matches(const std::string& etag) const;
  void rename_to(const std::filesystem::path& target);

 private:
  std::filesystem::path path_;
  Fd file_;
  int64_t size_ = 0;
};

/// One model's part of the hub cache, in huggingface_hub's layout and under its locks:
///
///     refs/<branch or tag>         its newest known commit
///     blobs/<etag>                 contents
///     snapshots/<commit>/<file>    links to the blobs
///     .no_exist/<commit>/<file>    marks a file that the commit lacks
///     trees/<commit>.json          lists its files, if huggingface_hub has taken a snapshot
class RepoCache {
 public:
  RepoCache(const std::filesystem::path& cache, const std::string& repo);

  std::optional<std::string> find_commit(const std::string& revision) const;
  std::filesystem::path snapshot(const std::string& commit) const;
  bool has(const std::string& commit, const std::string& file) const;
  /// Whether the commit has the file on the hub, if the cache can tell.
  std::optional<bool> exists_on_hub(const std::string& commit, const std::string& file) const;

  /// These two only save requests later, so a read-only cache does not make them throw.
  void set_ref(const std::string& revision, const std::string& commit) const;
  void mark_absent(const std::string& commit, const std::string& file) const;

  /// Links a file into its snapshot. Calls `download` first unless the blob is there, or another
  /// process fetches it meanwhile.
  void add(const std::string& commit, const std::string& file, const std::string& etag,
           const std::function<void(PartialBlob&)>& download) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace lockstep::weights
