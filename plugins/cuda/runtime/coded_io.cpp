#include "runtime/coded_io.h"

#include <vector>

namespace lockstep::gpu {
namespace {

constexpr int64_t kStagedElements = 4 << 20;

// Whole cells, as many as the staging holds.
std::vector<Box> cut_into_strips(const Box& box) {
  std::vector<Box> strips;
  if (box.numel() == 0) return strips;
  const int64_t step = greater<int64_t>(kStagedElements / box.extent[1] / kCellSide, 1) * kCellSide;
  for (int64_t row = 0; row < box.extent[0]; row += step)
    strips.push_back(box.narrow(0, row, lesser(step, box.extent[0] - row)));
  return strips;
}

}  // namespace

TensorView CodedIo::staging(const Shape& shape) {
  const size_t bytes = sizeof(Bf16) * greater(shape.numel(), kStagedElements);
  if (!staging_ || staging_->capacity() < bytes) {
    staging_.reset();
    staging_ = Mapping::allocate(stream_, bytes);
  }
  return io_.view_of(staging_->data(), Dtype::kBF16, shape);
}

void CodedIo::write(const CodedMatrix& matrix, const Box& box, const TensorView& values) {
  for (const Box& strip : cut_into_strips(box)) {
    const TensorView staged = staging(strip.extent);
    io_.copy(slice(values, strip.relative_to(box)), staged);
    encode_box(stream_->driver(), matrix, strip, static_cast<const Bf16*>(staged.data));
  }
}

void CodedIo::read(const CodedMatrix& matrix, const Box& box, const TensorView& values) {
  for (const Box& strip : cut_into_strips(box)) {
    const TensorView staged = staging(strip.extent);
    decode_box(stream_->driver(), matrix, strip, static_cast<Bf16*>(staged.data));
    io_.copy(staged, slice(values, strip.relative_to(box)));
  }
}

// The stride is in bytes.
void CodedIo::copy_rows(const TensorView& from, uint8_t* to, int stride) {
  TensorView place = io_.view_of(to, from.dtype, from.shape);
  place.strides[0] = stride / static_cast<int64_t>(size_of(from.dtype));
  io_.copy(from, place);
}

void CodedIo::write_codes(const CodedMatrix& matrix, const Box& box, const CodedValues& coded) {
  const std::optional<Box> own = intersect(box, Box::whole({matrix.rows, matrix.depth}));
  if (!own) return;
  const Coding coding = matrix.coding;
  const auto top = static_cast<int>(own->offset[0]);
  const int64_t skipped = top - box.offset[0];
  copy_rows(coded.codes.narrow(0, skipped, own->extent[0]),
            matrix.data + matrix.codes_offset(top) + box.offset[1] / codes_per_byte(coding),
            matrix.code_stride());

  const int64_t first = skipped / block_rows(coding);
  const TensorView scales =
      coded.scales.narrow(0, first, ceil_div(skipped + own->extent[0], block_rows(coding)) - first);
  uint8_t* const row = matrix.data + matrix.scales_offset(top);
  const int64_t left = box.offset[1] / block_columns(coding);
  if (is_fp8(coding)) return copy_rows(scales, row + left * sizeof(float), matrix.scale_stride());
  std::vector<uint8_t> exponents;
  for (int64_t i = 0; i < scales.shape[0]; ++i) {
    const float* given = static_cast<const float*>(scales.data) + i * scales.strides[0];
    for (const float scale : std::span(given, scales.shape[1]))
      exponents.push_back(to_ue8m0(scale));
  }
  copy_rows(TensorView::contiguous(exponents.data(), Dtype::kU8, scales.shape), row + left,
            matrix.scale_stride());
}

}  // namespace lockstep::gpu
