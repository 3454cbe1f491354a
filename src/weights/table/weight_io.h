#pragma once

#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "tensor/half.h"
#include "weights/table/arriving_codes.h"
#include "weights/table/weight_table.h"

namespace lockstep::weights {

/// Writes and reads the parts of a table, by boxes in the coordinates of their tensors. The
/// platform's loaders may write at once.
///
/// A scale must not depend on how its values came. So a quantised matrix is written in cells, which
/// are int8's rows or squares of blocks, and a cell's pieces wait on the host until all have come.
class WeightIo {
 public:
  WeightIo(Platform& platform, const WeightTable& table) : platform_(platform), table_(table) {}

  /// Takes any box of WeightTable::cover().
  void write(size_t part, const Box& box, const TensorView& values);
  /// Takes whole rows of a checkpoint, which start a block.
  void write_codes(size_t part, const Box& box, const CodedValues& coded);
  /// Takes any box of the cover's codes in FP8, or of their scales. Only one thread may call it.
  void write_fp8(size_t part, const Box& box, const TensorView& codes_or_scales);
  void read(size_t part, const Box& box, const TensorView& values);
  void drop_pieces() {
    pieces_.clear();
    arriving_.clear();
  }

 private:
  struct PartialCell {
    std::vector<BFloat16> values;
    int64_t filled = 0;
  };

  struct Placed {
    Box box;
    TensorView values;
  };

  std::vector<Placed> in_weight(size_t part, const Box& box, const TensorView& values) const;
  static std::vector<Placed> flatten(const Placed& kernel, const Shape& whole);
  void write_plain(size_t part, const Box& box, const TensorView& values);
  void write_cells(size_t part, const Box& box, const TensorView& values);
  void add_pieces(size_t part, const Shape& cell_shape, const Box& box, const TensorView& values);
  void add_piece(size_t part, const Box& cell, const Box& box, const TensorView& piece);

  Platform& platform_;
  const WeightTable& table_;
  std::mutex pieces_mutex_;
  std::map<std::tuple<size_t, int64_t, int64_t>, PartialCell> pieces_;  // By part and corner.
  std::map<size_t, ArrivingCodes> arriving_;
};

/// The values themselves, or if they are on the platform's device, a bfloat16 copy in `room`.
TensorView on_host(Platform& platform, const TensorView& values, std::vector<BFloat16>& room);

}  // namespace lockstep::weights
