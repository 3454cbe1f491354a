#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/os/fd.h"
#include "base/os/file_stamp.h"
#include "lockstep/tensor.h"

namespace lockstep::weights {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kShardIndexFile = "model.safetensors.index.json";

/// A row-major tensor in a checkpoint.
struct StoredTensor {
  Dtype dtype = Dtype::kF32;  ///< kBF16, kF16 or kF32, or for codes and scales kF8 or kU8.
  Shape shape;
  int shard = 0;
  int64_t offset = 0;  ///< In bytes from the start of its file.
};

/// The safetensors weights in a model's folder, single or sharded. It reads with pread: a mapping
/// would count as resident memory, and turn a file that is cut later into SIGBUS.
class Checkpoint {
 public:
  /// Checks all but the tensors' values. Throws ModelError with the file and the cause, also if the
  /// folder holds an adapter, or a single file and shards that differ.
  explicit Checkpoint(const std::filesystem::path& folder);
  /// Opens one safetensors file of any name, with the same checks.
  static Checkpoint of_file(const std::filesystem::path& path);

  const std::map<std::string, StoredTensor, std::less<>>& tensors() const { return tensors_; }

  /// Fills `out` with the tensor's bytes, starting at an element. Any thread may call it. Throws
  /// ModelError if the file cannot be read or has shrunk.
  void read(const StoredTensor& tensor, int64_t first_element, std::span<std::byte> out) const;
  /// Whether a tensor has the dtype, shape and bytes of one in another checkpoint, or in this.
  bool equals(const StoredTensor& own, const Checkpoint& other, const StoredTensor& theirs) const;

  /// The files that hold the tensors.
  std::vector<std::filesystem::path> files() const;
  /// Equal for two processes of one host only if they have opened the same files in the same state.
  uint64_t identity() const;
  /// The stamps of those files, and of every file that had a say in choosing them.
  const FileStamps& stamps() const { return stamps_; }
  /// Makes programs wait that would write into the files. The checkpoint outlives the result.
  std::list<ReadLease> hold_off_writers() const;
  /// Throws ModelError if an open file has been written to. Unlike a check of the stamps, it lets
  /// the files be replaced or removed.
  void check_not_written() const;

 private:
  struct Shard {
    std::filesystem::path path;
    Fd file;
    FileStamp stamp;
  };

  Checkpoint() = default;

  void add_shard(const std::filesystem::path& path);
  void add_indexed_shards(const std::filesystem::path& folder, const std::string& index_file);
  void check_shards_agree(const std::filesystem::path& folder);

  FileStamps stamps_;
  std::vector<Shard> shards_;
  std::map<std::string, StoredTensor, std::less<>> tensors_;
};

/// The file that config.json names in place of the usual ones, if any. Throws ModelError.
std::optional<std::string> named_weights_file(const std::filesystem::path& folder);
inline bool is_shard_index(std::string_view file) {
  return file.ends_with(".safetensors.index.json");
}

/// The files that a shard index names. Throws ModelError.
std::set<std::string> shard_names(const std::filesystem::path& index_path);

}  // namespace lockstep::weights
