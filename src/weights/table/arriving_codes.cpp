#include "weights/table/arriving_codes.h"

#include "base/range.h"
#include "lockstep/plugin/host_ops.h"
#include "tensor/quantizer.h"
#include "weights/files/coded_tensor.h"
#include "weights/table/inspection.h"

namespace lockstep::weights {
namespace {

Shape count_blocks(const Shape& shape) {
  return {ceil_div(shape[0], kCellSide), ceil_div(shape[1], kCellSide)};
}

Box blocks_of(const Box& box) { return {count_blocks(box.offset), count_blocks(box.extent)}; }

void copy_to_host(Platform& platform, const TensorView& from, const TensorView& to) {
  from.device.is_host() ? host_ops::copy(from, to) : platform.read_tensor(to, from);
}

// On the host, with contiguous rows. It is in `room` unless it was so already.
TensorView plain_rows(Platform& platform, const TensorView& matrix, std::vector<std::byte>& room) {
  if (matrix.device.is_host() && matrix.strides[1] == 1) return matrix;
  room.resize(matrix.nbytes());
  const TensorView copy = TensorView::contiguous(room.data(), matrix.dtype, matrix.shape);
  copy_to_host(platform, matrix, copy);
  return copy;
}

}  // namespace

TensorPart fp8_scales_of(const TensorPart& codes) {
  return {fp8_scales_name(codes.name), count_blocks(codes.shape), blocks_of(codes.box)};
}

Inspection inspect_fp8(Platform& platform, const TensorView& codes_or_scales) {
  if (codes_or_scales.numel() == 0) return {};
  std::vector<std::byte> room;
  std::vector<float> widened;
  const TensorView rows = plain_rows(platform, codes_or_scales, room);
  if (rows.dtype == Dtype::kF8)
    return {is_finite({.coding = Coding::kFp8, .codes = rows}), hash_rows(rows)};
  const TensorView scales = widen_scales(rows, widened);
  return {is_finite({.coding = Coding::kFp8, .scales = scales}), hash_rows(scales)};
}

ArrivingCodes::ArrivingCodes(const Box& box)
    : box_(box),
      blocks_(blocks_of(box)),
      scales_(blocks_.numel()),
      lacking_(box.numel() + blocks_.numel()) {}

void ArrivingCodes::add_codes(Platform& platform, const Box& piece, const TensorView& codes) {
  codes_.resize(box_.numel());  // Not before, since all of an update's scales may come first.
  const TensorView own = TensorView::contiguous(codes_.data(), Dtype::kF8, box_.extent);
  copy_to_host(platform, codes, slice(own, piece.relative_to(box_)));
  lacking_ -= piece.numel();
}

void ArrivingCodes::add_scales(Platform& platform, const Box& piece, const TensorView& scales) {
  std::vector<std::byte> room;
  std::vector<float> widened;
  host_ops::copy(widen_scales(plain_rows(platform, scales, room), widened),
                 slice(coded().scales, piece.relative_to(blocks_)));
  lacking_ -= piece.numel();
}

CodedValues ArrivingCodes::coded() const {
  return {Coding::kFp8, TensorView::contiguous(codes_.data(), Dtype::kU8, box_.extent),
          TensorView::contiguous(scales_.data(), Dtype::kF32, blocks_.extent)};
}

}  // namespace lockstep::weights
