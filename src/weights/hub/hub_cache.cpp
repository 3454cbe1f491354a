#include "weights/hub/hub_cache.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cctype>
#include <memory>
#include <vector>

#include "base/error.h"
#include "base/json/json.h"
#include "base/os/file.h"
#include "base/os/io.h"
#include "base/os/log.h"

namespace lockstep::weights {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFolderPrefix = "models--";

std::string folder_name(std::string repo) {
  if (const size_t slash = repo.find('/'); slash != std::string::npos) repo.replace(slash, 1, "--");
  return std::string(kFolderPrefix) + repo;
}

void make_parent(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) {
    fail("cannot create {}: {}; HF_HUB_CACHE moves the cache", path.parent_path().string(),
         error.message());
  }
}

void write_if_possible(const fs::path& path, std::string_view content) {
  try {
    make_parent(path);
    replace_file(path, content);
  } catch (const Error& error) {
    log::debug("{}", error.what());
  }
}

// Held until the descriptor is closed, so a process that dies blocks nobody.
Fd lock_file(const fs::path& path, const std::string& what) {
  make_parent(path);
  while (true) {
    Fd lock(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0664));
    if (!lock) fail_errno("cannot open {}", path.string());
    if (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
      // Some network file systems have no locks. The blob's hash still guards its content.
      if (errno != EWOULDBLOCK) return lock;
      log::info("waiting for another process that is fetching {}", what);
      if (::flock(lock.get(), LOCK_EX) != 0) continue;
    }
    // Some versions of Python's filelock delete the file as they unlock it.
    struct stat status{};
    if (::fstat(lock.get(), &status) != 0 || status.st_nlink > 0) return lock;
  }
}

}  // namespace

bool is_plain_name(std::string_view name) {
  const auto is_plain = [](unsigned char c) {
    return (c < 0x80 && std::isalnum(c) != 0) || c == '-' || c == '_' || c == '.';
  };
  return !name.empty() && name.front() != '.' && std::ranges::all_of(name, is_plain);
}

bool is_commit(std::string_view revision) {
  return revision.size() == 40 && revision.find_first_not_of("0123456789abcdef") == revision.npos;
}

std::string commit_of(const fs::path& folder) {
  const fs::path snapshot = (folder / "").lexically_normal().parent_path();
  const std::string name = snapshot.filename();
  return snapshot.parent_path().filename() == "snapshots" && is_commit(name) ? name : "";
}

std::string repo_of(const fs::path& folder) {
  if (commit_of(folder).empty()) return "";
  const fs::path snapshot = (folder / "").lexically_normal().parent_path();
  std::string name = snapshot.parent_path().parent_path().filename();
  if (!name.starts_with(kFolderPrefix)) return "";
  name.erase(0, kFolderPrefix.size());
  if (const size_t dashes = name.find("--"); dashes != std::string::npos)
    name.replace(dashes, 2, "/");
  return name;
}

PartialBlob::PartialBlob(fs::path path)
    : path_(std::move(path)),
      file_(::open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  if (!file_) fail_errno("cannot create {}", path_.string());
  size_ = ::lseek(file_.get(), 0, SEEK_END);
}

void PartialBlob::append(std::string_view bytes) {
  write_all(file_.get(), bytes, path_);
  size_ += std::ssize(bytes);
}

void PartialBlob::clear() {
  if (::ftruncate(file_.get(), 0) != 0) fail_errno("cannot empty {}", path_.string());
  size_ = 0;
}

bool PartialBlob::matches(const std::string& etag) const {
  const bool is_hex = etag.find_first_not_of("0123456789abcdef") == std::string::npos;
  const bool is_git_hash = etag.size() == 40;
  if (!is_hex || (!is_git_hash && etag.size() != 64)) return true;

  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> hash(EVP_MD_CTX_new(),
                                                                     EVP_MD_CTX_free);
  if (EVP_DigestInit_ex(hash.get(), is_git_hash ? EVP_sha1() : EVP_sha256(), nullptr) != 1) {
    fail("OpenSSL cannot compute the hash of {}", path_.string());
  }
  if (is_git_hash) {
    const std::string prefix = fmt::format("blob {}", size_);
    EVP_DigestUpdate(hash.get(), prefix.c_str(), prefix.size() + 1);  // With its NUL.
  }
  std::vector<std::byte> buffer(1 << 20);
  int64_t offset = 0;
  while (const size_t count = read_at(file_.get(), offset, buffer, path_)) {
    EVP_DigestUpdate(hash.get(), buffer.data(), count);
    offset += static_cast<int64_t>(count);
  }
  unsigned char digest[EVP_MAX_MD_SIZE] = {};
  EVP_DigestFinal_ex(hash.get(), digest, nullptr);
  std::string hex;
  for (size_t i = 0; i < etag.size() / 2; ++i) hex += fmt::format("{:02x}", digest[i]);
  return hex == etag;
}

void PartialBlob::rename_to(const fs::path& target) {
  // A blob is trusted by its name from now on, so its bytes must be on the disk first.
  if (::fsync(file_.get()) != 0) fail_errno("cannot write {}", path_.string());
  fs::rename(path_, target);
}

RepoCache::RepoCache(const fs::path& cache, const std::string& repo)
    : folder_(cache / folder_name(repo)), locks_(cache / ".locks" / folder_name(repo)) {}

std::optional<std::string> RepoCache::find_commit(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  std::string commit = read_file(folder_ / "refs" / revision).value_or("");
  if (commit.ends_with('\n')) commit.pop_back();
  if (!is_plain_name(commit)) return std::nullopt;
  return commit;
}

fs::path RepoCache::snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

bool RepoCache::has(const std::string& commit, const std::string& file) const {
  return fs::exists(snapshot(commit) / file);
}

std::optional<bool> RepoCache::exists_on_hub(const std::string& commit,
                                             const std::string& file) const {
  if (fs::exists(fs::symlink_status(snapshot(commit) / file))) return true;
  try {
    const std::optional<Json> tree = read_model_json(folder_ / "trees" / (commit + ".json"));
    if (tree && (*tree)["format_version"] == Json(1))
      return tree->at("files").find(file) != nullptr;
  } catch (const Error& error) {
    log::debug("{}", error.what());
  }
  if (fs::exists(folder_ / ".no_exist" / commit / file)) return false;
  return std::nullopt;
}

void RepoCache::set_ref(const std::string& revision, const std::string& commit) const {
  if (find_commit(revision) != commit) write_if_possible(folder_ / "refs" / revision, commit);
}

void RepoCache::mark_absent(const std::string& commit, const std::string& file) const {
  write_if_possible(folder_ / ".no_exist" / commit / file, "");
}

void RepoCache::add(const std::string& commit, const std::string& file, const std::string& etag,
                    const std::function<void(PartialBlob&)>& download) const {
  const Fd lock = lock_file(locks_ / (etag + ".lock"), file);
  if (has(commit, file)) return;
  const fs::path blob = folder_ / "blobs" / etag;
  if (!fs::exists(blob)) {
    make_parent(blob);
    PartialBlob partial(blob.string() + ".incomplete");
    download(partial);
    partial.rename_to(blob);
  }
  const fs::path link = (snapshot(commit) / file).lexically_normal();
  if (fs::exists(link)) return;  // An old link whose blob had been deleted.
  make_parent(link);
  fs::remove(link);
  std::error_code no_links;
  fs::create_symlink(blob.lexically_normal().lexically_relative(link.parent_path()), link,
                     no_links);
  if (no_links) fs::rename(blob, link);
}

}  // namespace lockstep::weights
