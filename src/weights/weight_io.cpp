#include "weights/weight_io.h"

#include "tensor/floats.h"

namespace lockstep::weights {

void WeightIo::write(size_t part, const Box& box, const TensorView& values) {
  const Weight& weight = table_.weight(part);
  const Placed placed = in_weight(part, box, values);
  if (weight.dtype != Dtype::kI8 || box.extent[1] == weight.shape[1]) {
    return platform_.write_weight(weight, placed.box, placed.values);
  }
  for (int64_t i = 0; i < box.extent[0]; ++i) {
    add_piece(part, placed.box.offset[0] + i, placed.box.offset[1], values.narrow(0, i, 1));
  }
}

void WeightIo::read(size_t part, const Box& box, const TensorView& values) {
  const Placed placed = in_weight(part, box, values);
  platform_.read_weight(table_.weight(part), placed.box, placed.values);
}

WeightIo::Placed WeightIo::in_weight(size_t part, const Box& box, const TensorView& values) const {
  Placed placed{box.relative_to(table_.parts()[part].box), values};
  if (table_.layout(part) == WeightTable::Layout::kTransposed) {
    for (Shape* axes :
         {&placed.box.offset, &placed.box.extent, &placed.values.shape, &placed.values.strides}) {
      std::swap((*axes)[0], (*axes)[1]);
    }
  }
  return placed;
}

void WeightIo::add_piece(size_t part, int64_t row, int64_t column, const TensorView& piece) {
  const Weight& weight = table_.weight(part);
  const Shape extent{1, weight.shape[1]};
  PartialRow& partial = pieces_[{part, row}];
  partial.values.resize(extent[1]);
  with_float_type(piece.dtype, [&]<typename Given>(Given) {
    const auto* given = static_cast<const Given*>(piece.data);
    for (int64_t i = 0; i < piece.shape[1]; ++i)
      partial.values[column + i] = convert_float<BFloat16>(given[i * piece.strides[1]]);
  });
  partial.filled += piece.shape[1];
  if (partial.filled < extent[1]) return;
  platform_.write_weight(weight, {{row, 0}, extent},
                         TensorView::contiguous(partial.values.data(), Dtype::kBF16, extent));
  pieces_.erase({part, row});
}

}  // namespace lockstep::weights
