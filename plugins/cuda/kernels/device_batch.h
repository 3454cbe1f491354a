#pragma once

#include <lockstep/plugin/batch.h>

#include "runtime/driver.h"

namespace lockstep::gpu {

/// A value of a program, in the device's memory. Whoever uses it knows the element's type.
struct Matrix {
  std::byte* data = nullptr;
  int stride = 0;  ///< In elements.
  int width = 0;

  template <typename T>
  LOCKSTEP_PORTABLE T* row(int64_t index) const {
    return reinterpret_cast<T*>(data) + index * stride;
  }
};

/// What op::Columns picks from a float32 matrix, for the kernels that read it where it lies.
struct ColumnView {
  const float* start = nullptr;
  int stride = 0;
  int width = 0;
  int count = 1;
  int period = 1;

  static ColumnView whole(const Matrix& matrix) {
    return {matrix.row<float>(0), matrix.stride, matrix.width};
  }

  LOCKSTEP_PORTABLE const float* at(int64_t row, int column) const {
    return start + row * stride + (column / count * period + column % count);
  }
};

struct RowRange {
  int32_t first = 0;
  int32_t count = 0;
};

/// A rank's share of some rows, as ValueType::own_rows has it.
constexpr RowRange own_share(int rows, int ranks, int rank) {
  return {rank * (rows / ranks) + lesser(rank, rows % ranks),
          rows / ranks + (rank < rows % ranks ? 1 : 0)};
}

/// Rows that are multiplied by one matrix of a table: at most a tile of them.
struct RowJob {
  int32_t factor = 0;
  RowRange entries;  ///< Of RowJobs::rows.
};

struct RowJobs {
  uint32_t count = 0;
  const RowJob* jobs = nullptr;
  const int32_t* rows = nullptr;
};

/// Of either all tokens or samples, or those that Batch::output_rows names.
struct RowSet {
  RowRange all;
  RowRange own;
  RowJobs adapted;
};

/// Up to kRows rows of a chunk. Only a chunk's first segment meets its recurrent state.
struct Segment {
  static constexpr int kRows = 32;

  RowRange rows;
  int32_t chunk = 0;
};

/// What the ops that have a RecurrentState need.
struct Recurrences {
  int32_t chunk_count = 0;
  int32_t segment_count = 0;
  const Chunk* chunks = nullptr;  ///< The longest first, so that none of them starts last.
  const Segment* segments = nullptr;
};

/// A Batch as kernels see it. It lies at a fixed address, so that a graph serves any batch that
/// fits its grids: those are for a padded number of rows, and blocks past the real number leave.
struct DeviceBatch {
  RowSet inputs;
  RowSet outputs;
  uint32_t number = 0;  ///< Counts a program's launches.

  const TokenId* tokens = nullptr;
  const int32_t* positions = nullptr;
  const int32_t* kv_blocks = nullptr;      ///< For each token, the block that it is written to.
  const int32_t* window_blocks = nullptr;  ///< The same, in the caches that have a window.
  const int32_t* block_table = nullptr;
  const int32_t* source_rows = nullptr;  ///< Null if the batch has none.
  const int32_t* output_rows = nullptr;
  Recurrences recurrences;

  const SampleRow* samples = nullptr;
  const int64_t* rooms = nullptr;  ///< For each own sample, where its log-probabilities start.
  const LogitAdjustment* adjustments = nullptr;
  const TokenId* listed_tokens = nullptr;
  const MaskWord* masks = nullptr;  ///< Only those of the own samples, from `first_mask_word` on.
  int32_t first_mask_word = 0;

  LOCKSTEP_PORTABLE const MaskWord* mask_of(const SampleRow& row) const {
    return row.mask_words > 0 ? masks + (row.first_mask_word - first_mask_word) : nullptr;
  }
};

}  // namespace lockstep::gpu
