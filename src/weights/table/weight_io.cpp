#include "weights/table/weight_io.h"

#include <utility>

#include "tensor/floats.h"

namespace lockstep::weights {

void WeightIo::write(size_t part, const Box& box, const TensorView& values) {
  const Weight& weight = table_.weight(part);
  for (const Placed& placed : in_weight(part, box, values)) {
    if (weight.dtype != Dtype::kI8 || box.extent[1] == weight.shape[1]) {
      platform_.write_weight(weight, placed.box, placed.values);
      continue;
    }
    for (int64_t i = 0; i < box.extent[0]; ++i)
      add_piece(part, placed.box.offset[0] + i, placed.box.offset[1], values.narrow(0, i, 1));
  }
}

void WeightIo::read(size_t part, const Box& box, const TensorView& values) {
  for (const Placed& placed : in_weight(part, box, values))
    platform_.read_weight(table_.weight(part), placed.box, placed.values);
}

std::vector<WeightIo::Placed> WeightIo::in_weight(size_t part, const Box& box,
                                                  const TensorView& values) const {
  Placed placed{box.relative_to(table_.parts()[part].box), values};
  if (values.ndim() > 2) return flatten(placed, table_.parts()[part].shape);
  if (table_.layout(part) == WeightTable::Layout::kTransposed) {
    for (Shape* axes :
         {&placed.box.offset, &placed.box.extent, &placed.values.shape, &placed.values.strides}) {
      std::swap((*axes)[0], (*axes)[1]);
    }
  }
  return {placed};
}

// Whatever the box and the strides, each run along the last axis is a box of the matrix.
std::vector<WeightIo::Placed> WeightIo::flatten(const Placed& kernel, const Shape& whole) {
  const auto& [box, values] = kernel;
  const int last = values.ndim() - 1;
  std::vector<std::pair<int64_t, TensorView>> runs{{0, values}};
  for (int axis = 1; axis < last; ++axis) {
    for (const auto& [index, view] : std::exchange(runs, {})) {
      for (int64_t i = 0; i < box.extent[axis]; ++i)
        runs.emplace_back(index * whole[axis] + box.offset[axis] + i, view.narrow(axis, i, 1));
    }
  }
  std::vector<Placed> pieces;
  for (auto& [index, view] : runs) {
    view.shape = {view.shape[0], view.shape[last]};
    view.strides = {view.strides[0], view.strides[last]};
    pieces.push_back({{{box.offset[0], index * whole[last] + box.offset[last]}, view.shape}, view});
  }
  return pieces;
}

void WeightIo::add_piece(size_t part, int64_t row, int64_t column, const TensorView& piece) {
  const Weight& weight = table_.weight(part);
  const Shape extent{1, weight.shape[1]};
  const std::scoped_lock lock(pieces_mutex_);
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
