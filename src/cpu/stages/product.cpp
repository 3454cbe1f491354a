#include "cpu/stages/product.h"

#include <cstring>

namespace lockstep::cpu {

void Product::multiply(const std::byte* panel, Range rows, Bytes ahead, float* sums) const {
  const auto lines = static_cast<int64_t>(panel_bytes_ / kLineBytes);
  const bool has_scales = in_.type.dtype == Dtype::kI8;
  const Tile tile{.in = in_.row<std::byte>(rows.begin),
                  .in_stride = in_.stride,
                  .panel = panel,
                  .lines = ends_in_half() || has_scales ? lines - 1 : lines,
                  .out = sums,
                  .out_stride = kPanelWidth,
                  .prefetch = ahead.empty() ? panel : ahead.data(),
                  .prefetch_step = std::min<size_t>(ceil_div(ahead.size(), lines), kLineBytes)};
  if (tile.lines > 0) (*tiles_)(rows.size(), tile);
  if (ends_in_half()) multiply_half_line(tile, rows.size());
}

// An odd number of bfloat16 inputs ends in half a lane, and what follows it could be a NaN.
void Product::multiply_half_line(Tile tile, int64_t rows) const {
  uint32_t lanes[kMaxTileRows] = {};
  for (int64_t row = 0; row < rows; ++row) {
    std::memcpy(&lanes[row], tile.in + row * tile.in_stride + tile.lines * kLaneBytes,
                kLaneBytes / 2);
  }
  tile.in = reinterpret_cast<const std::byte*>(lanes);
  tile.in_stride = kLaneBytes;
  tile.panel += tile.lines * kLineBytes;
  tile.accumulate = tile.lines > 0;
  tile.lines = 1;
  (*tiles_)(rows, tile);
}

// Each cell's lines are multiplied while they are in the L1 cache. The two steps share the
// prefetch, so that memory is busy during both.
void Product::multiply_coded(const Panel& panel, Range rows, Bytes ahead, float* sums,
                             std::byte* room) const {
  const Dtype dtype = in_.type.dtype;
  const int64_t depth = in_.type.width;
  const int64_t cell_lines = panel_lines(dtype, kCellSide);
  const int64_t code_lines = CodedLayout(panel.coding, depth).lines_before(kCellSide);
  const int64_t half = std::min<int64_t>(ceil_div(ahead.size(), 2 * ceil_div(depth, kCellSide)),
                                         code_lines * kLineBytes);
  const std::byte* prefetch = ahead.empty() ? room : ahead.data();
  for (int64_t first = 0; first < depth; first += kCellSide, prefetch += 2 * half) {
    decode(panel, first, room, prefetch, ceil_div(half, code_lines));
    (*tiles_)(rows.size(), {.in = in_.at(rows.begin, first),
                            .in_stride = in_.stride,
                            .panel = room,
                            .lines = std::min(cell_lines, panel_lines(dtype, depth - first)),
                            .out = sums,
                            .out_stride = kPanelWidth,
                            .accumulate = first > 0,
                            .prefetch = prefetch + half,
                            .prefetch_step = static_cast<size_t>(ceil_div(half, cell_lines))});
  }
}

Panel Product::decode_whole(const Panel& panel, std::byte* room) const {
  for (int64_t first = 0; first < in_.type.width; first += kCellSide)
    decode(panel, first, room + panel_bytes(in_.type.dtype, first), room, 0);
  return {{room, panel_bytes_}};
}

// One cell's depth, from `first`.
void Product::decode(const Panel& panel, int64_t first, std::byte* out, const std::byte* prefetch,
                     size_t prefetch_step) const {
  const Range range{first, std::min(first + kCellSide, in_.type.width)};
  const CodedLayout layout(panel.coding, in_.type.width);
  const CodeLines run{.codes = &panel.bytes[layout.code_offset(0, first)],
                      .lines = layout.lines_before(range.size()),
                      .scales = &panel.bytes[layout.scales_offset(first)],
                      .out = out,
                      .prefetch = prefetch,
                      .prefetch_step = prefetch_step};
  const auto kernel = is_fp8(panel.coding) ? kernels_->decode_fp8 : kernels_->decode_mxfp4;
  if (in_.type.dtype == Dtype::kBF16 && panel.first_block_outputs == kPanelWidth && kernel(run))
    return;
  decode_lines(panel, in_.type.width, range, in_.type.dtype, out);
}

}  // namespace lockstep::cpu
