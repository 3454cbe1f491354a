#include "weights/table/weight_io.h"

#include <utility>

#include "base/range.h"
#include "tensor/floats.h"
#include "tensor/quantizer.h"

namespace lockstep::weights {
namespace {

bool have_same_codes(Coding a, Coding b) { return to_string(a) == to_string(b); }

// The cells that a box has whole, if any. They lie on a grid from the tensor's corner, and end
// where the cover does.
std::optional<Box> whole_cells(const Box& box, const Box& cover, const Shape& cell) {
  Box cells = box;
  for (int axis = 0; axis < 2; ++axis) {
    int64_t begin = box.offset[axis];
    int64_t end = begin + box.extent[axis];
    if (begin != cover.offset[axis]) begin = round_up(begin, cell[axis]);
    if (end != cover.offset[axis] + cover.extent[axis]) end -= end % cell[axis];
    if (end <= begin) return std::nullopt;
    cells.offset[axis] = begin;
    cells.extent[axis] = end - begin;
  }
  return cells;
}

}  // namespace

TensorView on_host(Platform& platform, const TensorView& values, std::vector<BFloat16>& room) {
  if (values.device.is_host()) return values;
  room.resize(values.numel());
  const TensorView copy = TensorView::contiguous(room.data(), Dtype::kBF16, values.shape);
  platform.read_tensor(copy, values);
  return copy;
}

void WeightIo::write(size_t part, const Box& box, const TensorView& values) {
  const Weight& weight = table_.weight(part);
  const bool is_int8 = weight.dtype == Dtype::kI8;
  if (!is_int8 && table_.coding(part) == Coding::kNone) return write_plain(part, box, values);
  const Shape cell = is_int8 ? Shape{1, weight.shape[1]} : Shape{kCellSide, kCellSide};
  const std::optional<Box> cells = whole_cells(box, table_.cover(part), cell);
  if (!cells) return add_pieces(part, cell, box, values);
  write_cells(part, *cells, slice(values, cells->relative_to(box)));
  std::vector<Box> edges;
  subtract(box, *cells, edges);
  for (const Box& edge : edges) add_pieces(part, cell, edge, slice(values, edge.relative_to(box)));
}

void WeightIo::write_codes(size_t part, const Box& box, const CodedValues& coded) {
  const Weight& weight = table_.weight(part);
  if (have_same_codes(weight.coding, coded.coding))
    return platform_.write_codes(weight, box.relative_to(table_.parts()[part].box), coded);
  BlockQuantizer quantizer;
  const TensorView values = quantizer.dequantize(coded);
  if (have_same_codes(table_.coding(part), coded.coding)) return write_plain(part, box, values);
  const Box needed = *intersect(box, table_.cover(part));
  write(part, needed, slice(values, needed.relative_to(box)));
}

void WeightIo::write_fp8(size_t part, const Box& box, const TensorView& codes_or_scales) {
  const Box cover = table_.cover(part);
  ArrivingCodes& arriving = arriving_.try_emplace(part, cover).first->second;
  if (codes_or_scales.dtype == Dtype::kF8) {
    arriving.add_codes(platform_, box, codes_or_scales);
  } else {
    arriving.add_scales(platform_, box, codes_or_scales);
  }
  if (!arriving.is_whole()) return;
  write_codes(part, cover, arriving.coded());
  arriving_.erase(part);
}

// Takes what the box has of the part.
void WeightIo::write_plain(size_t part, const Box& box, const TensorView& values) {
  const std::optional<Box> own = intersect(box, table_.parts()[part].box);
  if (!own) return;
  for (const Placed& placed : in_weight(part, *own, slice(values, own->relative_to(box))))
    platform_.write_weight(table_.weight(part), placed.box, placed.values);
}

void WeightIo::write_cells(size_t part, const Box& box, const TensorView& values) {
  const Weight& weight = table_.weight(part);
  if (weight.coding == table_.coding(part))
    return platform_.write_weight(weight, box.relative_to(table_.parts()[part].box), values);
  std::vector<BFloat16> room;
  BlockQuantizer quantizer;
  const CodedValues coded =
      quantizer.quantize(table_.coding(part), on_host(platform_, values, room));
  write_plain(part, box, quantizer.dequantize(coded));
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

void WeightIo::add_pieces(size_t part, const Shape& cell_shape, const Box& box,
                          const TensorView& values) {
  std::vector<BFloat16> room;
  const TensorView host = on_host(platform_, values, room);
  const auto first = [&](int axis) {
    return box.offset[axis] - box.offset[axis] % cell_shape[axis];
  };
  for (int64_t top = first(0); top < box.offset[0] + box.extent[0]; top += cell_shape[0]) {
    for (int64_t left = first(1); left < box.offset[1] + box.extent[1]; left += cell_shape[1]) {
      const Box cell = *intersect({{top, left}, cell_shape}, table_.cover(part));
      const Box piece = *intersect(cell, box);
      add_piece(part, cell, piece.relative_to(cell), slice(host, piece.relative_to(box)));
    }
  }
}

// `box` is counted from the cell's corner.
void WeightIo::add_piece(size_t part, const Box& cell, const Box& box, const TensorView& piece) {
  const std::tuple key{part, cell.offset[0], cell.offset[1]};
  const std::scoped_lock lock(pieces_mutex_);
  PartialCell& partial = pieces_[key];
  partial.values.resize(cell.numel());
  with_float_type(piece.dtype, [&]<typename Given>(Given) {
    for (int64_t row = 0; row < box.extent[0]; ++row) {
      const Given* given = static_cast<const Given*>(piece.data) + row * piece.strides[0];
      BFloat16* kept = &partial.values[(box.offset[0] + row) * cell.extent[1] + box.offset[1]];
      for (int64_t i = 0; i < box.extent[1]; ++i)
        kept[i] = convert_float<BFloat16>(given[i * piece.strides[1]]);
    }
  });
  partial.filled += box.numel();
  if (partial.filled < cell.numel()) return;
  write_cells(part, cell, TensorView::contiguous(partial.values.data(), Dtype::kBF16, cell.extent));
  pieces_.erase(key);
}

}  // namespace lockstep::weights
