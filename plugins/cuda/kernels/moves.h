#pragma once

#include "kernels/device_batch.h"

/// The kernels that move rows and compute nothing. `rows` bounds the batch's.
namespace lockstep::gpu {

struct Embedding {
  const DeviceBatch* batch = nullptr;
  const TokenSlot* slots = nullptr;
  Matrix table;
  bool is_float = false;
  int64_t first_token = 0;
  int64_t tokens = 0;
  Matrix out;
};

void embed(Driver& driver, const Embedding& embedding, int rows);

/// Copies `from.width` elements of each row.
struct RowMove {
  enum class Kind : uint8_t {
    kCopy,
    kSelect,   ///< From the rows that DeviceBatch::output_rows names.
    kGather,   ///< From those that DeviceBatch::source_rows names.
    kReplace,  ///< Likewise, but from `otherwise` where it names none.
    /// To or from a matrix in which each rank's own rows start at a multiple of `rank_rows`. That
    /// keeps the size of a collective the same for all batches of a graph.
    kSpread,
    kCollect,
  };

  const DeviceBatch* batch = nullptr;
  const RowRange* rows = nullptr;
  Kind kind = Kind::kCopy;
  int element_bytes = sizeof(float);
  Matrix from;
  Matrix otherwise;
  Matrix to;
  int ranks = 1;
  int rank_rows = 0;
};

void move_rows(Driver& driver, const RowMove& move, int rows);

struct ColumnCopy {
  const RowRange* rows = nullptr;
  ColumnView from;
  Matrix to;
};

void copy_columns(Driver& driver, const ColumnCopy& copy, int rows);

/// One rank's columns of a matrix. The shares lie one after another, each with padded rows.
struct Share {
  int32_t first_column = 0;
  int32_t width = 0;
  int32_t strides_before = 0;  ///< Of the earlier shares, added up.

  /// Where a row of it starts, in elements, if each share has `rows`.
  constexpr int64_t offset(int rows, int row) const {
    return int64_t{strides_before} * rows + int64_t{row} * padded(width);
  }
};

/// Puts the shares side by side or, if they have the same columns, adds them up in order.
struct ShareJoin {
  const RowRange* rows = nullptr;  ///< Null for all of `share_rows`.
  const std::byte* from = nullptr;
  const Share* shares = nullptr;
  int share_count = 0;
  int share_rows = 0;
  int element_bytes = sizeof(float);
  bool adds = false;
  Matrix to;
};

void join_shares(Driver& driver, const ShareJoin& join);

}  // namespace lockstep::gpu
