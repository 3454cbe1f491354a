#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/fd.h"
#include "lockstep/tensor.h"

namespace lockstep::weights {

/// If a folder has both, the single file counts, as in transformers.
inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kShardIndexFile = "model.safetensors.index.json";

/// A row-major tensor in a checkpoint.
struct StoredTensor {
  Dtype dtype = Dtype::kF32;  ///< kBF16, kF16 or kF32.
  Shape shape;
  int shard = 0;
  int64_t offset = 0;  ///< In bytes from the start of its file.
};

/// The safetensors weights in a model's folder, single or sharded. It reads with pread: a mapping
/// would count as resident memory, and turn a file that is cut later into SIGBUS.
class Checkpoint {
 public:
  /// Checks all but the tensors' values. Throws ModelError with the file and the cause.
  explicit Checkpoint(const std::filesystem::path& folder);
  /// The same for one file of any name.
  static Checkpoint of_file(const std::filesystem::path& path);

  const std::map<std::string, StoredTensor, std::less<>>& tensors() const { return tensors_; }

  /// Fills `out` with the tensor's bytes, starting at an element. Any thread may call it. Throws
  /// ModelError if the file cannot be read or has shrunk.
  void read(const StoredTensor& tensor, int64_t first_element, std::span<std::byte> out) const;

 private:
  struct Shard {
    std::filesystem::path path;
    Fd file;
  };

  Checkpoint() = default;

  void add_shard(const std::filesystem::path& path);
  void add_indexed_shards(const std::filesystem::path& index_path);

  std::vector<Shard> shards_;
  std::map<std::string, StoredTensor, std::less<>> tensors_;
};

/// The files that a shard index names. Throws ModelError.
std::set<std::string> shard_names(const std::filesystem::path& index_path);

}  // namespace lockstep::weights
