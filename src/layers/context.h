#pragma once

#include <string>
#include <vector>

#include "base/range.h"
#include "platform/recorder.h"
#include "weights/weight_table.h"

namespace lockstep::layers {

/// How the outputs of a matrix are cut among the tensor-parallel ranks.
struct Split {
  int64_t total = 0;
  Range own;
  std::vector<int64_t> widths;  ///< Of every rank.

  Split scaled(int64_t factor) const;
};

/// What layers are built in: one rank's place in its group, and its memory for weights and KV.
class Context {
 public:
  struct Memory {
    Location weights;
    Location kv_cache;
    size_t kv_block_stride = 0;
  };

  Context(const Platform& platform, Dtype dtype, int rank, int size, const Memory& memory);

  /// Shares that are multiples of `granule`, but for the last, and as even as that allows.
  Split split(int64_t total, int64_t granule = kTile) const;

  /// The rows `own` of a matrix [outputs, inputs].
  Weight matrix(std::string name, int64_t outputs, int64_t inputs, Range own);
  Weight vector(std::string name, int64_t size, Range own);
  /// Room in each KV block for one more layer.
  KvCache kv_cache(int heads, int head_dim);

  Recorder recorder(int max_rows) const { return {dtype_, max_rows, rank_, size_}; }
  weights::WeightTable& table() { return table_; }
  const weights::WeightTable& table() const { return table_; }
  size_t kv_block_bytes() const { return kv_block_bytes_; }

 private:
  // Matrix kernels work in tiles of outputs, and a partial tile costs as much as a whole one.
  static constexpr int64_t kTile = 32;

  const Platform& platform_;
  Dtype dtype_;
  int rank_;
  int size_;
  Memory memory_;
  weights::WeightTable table_;
  size_t kv_block_bytes_ = 0;
};

}  // namespace lockstep::layers
