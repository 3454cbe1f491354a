#include "weights/files/checkpoint.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "base/error.h"
#include "base/hash.h"
#include "base/json/json.h"
#include "base/os/file.h"
#include "base/os/io.h"
#include "weights/files/adapter_folder.h"
#include "weights/files/model_folder.h"
#include "weights/files/safetensors.h"

namespace lockstep::weights {
namespace {

namespace fs = std::filesystem;

// Runs `body`, and turns what it throws into a ModelError that names the file.
template <typename Body>
auto reading(const fs::path& path, const Body& body) {
  try {
    return body();
  } catch (const InvalidArgument& error) {
    fail<ModelError>("{}: {}", path.string(), error.what());
  } catch (const Error& error) {
    throw ModelError(error.what());
  }
}

// Also true of a broken link, so that opening it reports that.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

[[noreturn]] void explain_missing_weights(const fs::path& folder) {
  std::error_code error;
  std::string hint;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const fs::path name = entry.path().filename();
    const fs::path kind = name.extension();
    if (kind == ".safetensors") {
      hint = fmt::format(", so {} cannot be used", name.string());
      break;
    }
    if (kind == ".bin" || kind == ".pt" || kind == ".pth" || kind == ".gguf") {
      hint = fmt::format("; convert {} to safetensors, the only format read", name.string());
    }
  }
  if (error) fail<ModelError>("cannot read {}: {}", folder.string(), error.message());
  fail<ModelError>("{} has neither {} nor {}{}", folder.string(), kWeightsFile, kShardIndexFile,
                   hint);
}

std::string read_text(const Fd& file, int64_t offset, int64_t length, const fs::path& path) {
  std::string text(length, '\0');
  text.resize(read_at(file.get(), offset, std::as_writable_bytes(std::span(text)), path));
  return text;
}

struct FileHeader {
  std::vector<HeaderEntry> entries;
  int64_t data_offset = 0;
};

FileHeader read_header(const Fd& file, const fs::path& path) {
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) fail_errno("cannot read {}", path.string());
  if (!S_ISREG(status.st_mode)) fail<InvalidArgument>("not a regular file");

  constexpr std::string_view kLfsPointer = "version https://git-lfs";
  const std::string start = read_text(file, 0, kLfsPointer.size(), path);
  if (start == kLfsPointer) {
    fail<InvalidArgument>("a Git LFS pointer, not the weights; run `git lfs pull` in that folder");
  }
  const int64_t header_bytes = parse_header_length(start);
  const int64_t data_offset = kHeaderPrefixBytes + header_bytes;
  if (data_offset > status.st_size) {
    fail<InvalidArgument>("truncated: the file has {} bytes, but its header alone takes {}",
                          status.st_size, data_offset);
  }
  SafetensorsHeader header = parse_header(read_text(file, kHeaderPrefixBytes, header_bytes, path));
  const int64_t data_bytes = status.st_size - data_offset;
  if (header.data_bytes != data_bytes) {
    fail<InvalidArgument>("{}: the header describes {} bytes of tensors, but {} follow it",
                          header.data_bytes > data_bytes ? "truncated" : "too long",
                          header.data_bytes, data_bytes);
  }
  return {std::move(header.entries), data_offset};
}

std::map<std::string, std::string> read_shard_index(const fs::path& path) {
  return reading(path, [&] {
    std::error_code ignored;
    if (!fs::is_regular_file(path, ignored)) fail<InvalidArgument>("not a regular file");
    return parse_shard_index(read_file(path).value_or(""));
  });
}

std::set<std::string> distinct_shards(const std::map<std::string, std::string>& index) {
  std::set<std::string> names;
  for (const auto& [tensor, shard] : index) names.insert(shard);
  return names;
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& folder) {
  for (const char* file : {kConfigFile, kAdapterConfigFile, kWeightsFile, kShardIndexFile})
    stamps_.add(folder / file);
  if (is_present(folder / kAdapterConfigFile)) {
    fail<ModelError>(
        "{} holds an adapter beside the model, which transformers would apply; move {} and {} to a "
        "folder of their own, and load that as an adapter unless it has been merged",
        folder.string(), kAdapterConfigFile, kAdapterWeightsFile);
  }
  if (const std::optional<std::string> named = named_weights_file(folder)) {
    is_shard_index(*named) ? add_indexed_shards(folder, *named) : add_shard(folder / *named);
  } else if (is_present(folder / kWeightsFile)) {
    add_shard(folder / kWeightsFile);
    if (is_present(folder / kShardIndexFile)) check_shards_agree(folder);
  } else if (is_present(folder / kShardIndexFile)) {
    add_indexed_shards(folder, kShardIndexFile);
  } else {
    explain_missing_weights(folder);
  }
}

Checkpoint Checkpoint::of_file(const fs::path& path) {
  Checkpoint checkpoint;
  checkpoint.add_shard(path);
  return checkpoint;
}

void Checkpoint::add_shard(const fs::path& path) {
  stamps_.add(path);
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file) fail_errno<ModelError>("cannot open {}", path.string());
  const FileStamp stamp = FileStamp::of(file.get(), path);
  const FileHeader header = reading(path, [&] { return read_header(file, path); });
  const auto shard = static_cast<int>(shards_.size());
  shards_.push_back({path, std::move(file), stamp});

  for (const HeaderEntry& entry : header.entries) {
    constexpr Dtype kStored[] = {Dtype::kBF16, Dtype::kF16, Dtype::kF32, Dtype::kF8, Dtype::kU8};
    if (std::ranges::count(kStored, entry.dtype) == 0) {
      fail<ModelError>("{}: tensor {} is {}; weights must be BF16, F16, F32, FP8 or MXFP4",
                       path.string(), entry.name, to_string(entry.dtype));
    }
    const StoredTensor tensor{entry.dtype, entry.shape, shard, header.data_offset + entry.begin};
    const auto [stored, is_new] = tensors_.emplace(entry.name, tensor);
    if (!is_new) {
      fail<ModelError>("tensor {} is in both {} and {}", entry.name,
                       shards_[stored->second.shard].path.string(), path.string());
    }
  }
}

void Checkpoint::add_indexed_shards(const fs::path& folder, const std::string& index_file) {
  const fs::path index_path = folder / index_file;
  stamps_.add(index_path);
  const std::map<std::string, std::string> index = read_shard_index(index_path);
  for (const std::string& shard : distinct_shards(index)) add_shard(folder / shard);

  for (const auto& [name, shard] : index) {
    const auto stored = tensors_.find(name);
    if (stored == tensors_.end() || shards_[stored->second.shard].path != folder / shard) {
      fail<ModelError>("{} puts tensor {} in {}, which does not hold it", index_path.string(), name,
                       shard);
    }
  }
  for (const auto& [name, tensor] : tensors_) {
    if (!index.contains(name)) {
      fail<ModelError>("{} holds tensor {}, which {} does not list",
                       shards_[tensor.shard].path.string(), name, index_file);
    }
  }
}

// A save in one form leaves the other's files behind, and their times may be those of a download.
void Checkpoint::check_shards_agree(const fs::path& folder) {
  std::set<std::string> names = shard_names(folder / kShardIndexFile);
  names.erase(kWeightsFile);
  for (const std::string& name : names) stamps_.add(folder / name);
  if (std::ranges::none_of(names, [&](const auto& name) { return is_present(folder / name); }))
    return;
  try {
    Checkpoint sharded;
    sharded.add_indexed_shards(folder, kShardIndexFile);
    for (const auto& [name, theirs] : sharded.tensors_) {
      if (!tensors_.contains(name) || !equals(tensors_.at(name), sharded, theirs))
        fail<ModelError>("they differ in {}", name);
    }
  } catch (const ModelError& error) {
    fail<ModelError>("{} holds two checkpoints, {} and the shards of {} ({}); remove the stale one",
                     folder.string(), kWeightsFile, kShardIndexFile, error.what());
  }
}

void Checkpoint::read(const StoredTensor& tensor, int64_t first_element,
                      std::span<std::byte> out) const {
  const auto element = static_cast<int64_t>(size_of(tensor.dtype));
  const int64_t count = tensor.shape.numel();
  check_invariant(first_element >= 0 && first_element <= count &&
                      std::ssize(out) <= (count - first_element) * element,
                  "a read stays inside its tensor");
  const Shard& shard = shards_.at(tensor.shard);
  const int64_t offset = tensor.offset + first_element * element;
  reading(shard.path, [&] {
    if (read_at(shard.file.get(), offset, out, shard.path) != out.size()) {
      fail<InvalidArgument>("truncated while it was being read");
    }
  });
}

bool Checkpoint::equals(const StoredTensor& own, const Checkpoint& other,
                        const StoredTensor& theirs) const {
  constexpr int64_t kPieceElements = 1 << 18;
  if (own.dtype != theirs.dtype || own.shape != theirs.shape) return false;
  std::string a;
  std::string b;
  for (int64_t first = 0; first < own.shape.numel(); first += kPieceElements) {
    a.resize(std::min(kPieceElements, own.shape.numel() - first) * size_of(own.dtype));
    b.resize(a.size());
    read(own, first, std::as_writable_bytes(std::span(a)));
    other.read(theirs, first, std::as_writable_bytes(std::span(b)));
    if (a != b) return false;
  }
  return true;
}

std::vector<fs::path> Checkpoint::files() const {
  std::vector<fs::path> paths(shards_.size());
  std::ranges::transform(shards_, paths.begin(), &Shard::path);
  return paths;
}

uint64_t Checkpoint::identity() const {
  uint64_t hash = 0;
  for (const Shard& shard : shards_) {
    const auto& [device, inode, size, written_ns, changed_ns] = shard.stamp;
    for (const uint64_t field : {device, inode, static_cast<uint64_t>(changed_ns)})
      hash = hash_combine(hash, field);
  }
  return hash;
}

std::list<ReadLease> Checkpoint::hold_off_writers() const {
  std::list<ReadLease> leases;
  for (const Shard& shard : shards_) leases.emplace_back(shard.file.get());
  return leases;
}

void Checkpoint::check_not_written() const {
  for (const Shard& shard : shards_) {
    reading(shard.path, [&] {
      if (!FileStamp::of(shard.file.get(), shard.path).has_same_content(shard.stamp))
        fail<InvalidArgument>("changed while it was being read");
    });
  }
}

std::optional<std::string> named_weights_file(const fs::path& folder) {
  const Json config = read_model_json(folder / kConfigFile).value_or(Json::Object());
  return reading(folder / kConfigFile, [&]() -> std::optional<std::string> {
    const Json& named = config["transformers_weights"];
    if (named.is_null()) return std::nullopt;
    std::string file = named.is_string() ? named.as_string() : "";
    if (stays_in_folder(file) && (file.ends_with(".safetensors") || is_shard_index(file)))
      return file;
    fail<InvalidArgument>(
        "transformers_weights is {}, which is no safetensors file or index in the model's folder",
        named.excerpt());
  });
}

std::set<std::string> shard_names(const fs::path& index_path) {
  return distinct_shards(read_shard_index(index_path));
}

}  // namespace lockstep::weights
