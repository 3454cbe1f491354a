#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "tensor/half.h"
#include "weights/table/weight_table.h"

namespace lockstep::weights {

/// Writes and reads the parts of a table, by boxes in the coordinates of their tensors.
class WeightIo {
 public:
  WeightIo(Platform& platform, const WeightTable& table) : platform_(platform), table_(table) {}

  /// A row of an int8 matrix has one scale, so its pieces wait here until all have come. The
  /// platform's loaders may call this at once.
  void write(size_t part, const Box& box, const TensorView& values);
  void read(size_t part, const Box& box, const TensorView& values);
  void drop_pieces() { pieces_.clear(); }

 private:
  struct PartialRow {
    std::vector<BFloat16> values;
    int64_t filled = 0;
  };

  struct Placed {
    Box box;
    TensorView values;
  };

  std::vector<Placed> in_weight(size_t part, const Box& box, const TensorView& values) const;
  static std::vector<Placed> flatten(const Placed& kernel, const Shape& whole);
  void add_piece(size_t part, int64_t row, int64_t column, const TensorView& piece);

  Platform& platform_;
  const WeightTable& table_;
  std::mutex pieces_mutex_;
  std::map<std::pair<size_t, int64_t>, PartialRow> pieces_;  // By part and row.
};

}  // namespace lockstep::weights
