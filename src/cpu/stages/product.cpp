#include "cpu/stages/product.h"

#include <cstring>

namespace lockstep::cpu {

void Product::multiply(const std::byte* panel, Range rows, Bytes ahead, float* sums) const {
  const auto lines = static_cast<int64_t>(panel_bytes_ / kLineBytes);
  const bool ends_in_half = in_.type.dtype == Dtype::kBF16 && in_.type.width % 2 != 0;
  const bool has_scales = in_.type.dtype == Dtype::kI8;
  const Tile tile{.in = in_.row<std::byte>(rows.begin),
                  .in_stride = in_.stride,
                  .panel = panel,
                  .lines = ends_in_half || has_scales ? lines - 1 : lines,
                  .out = sums,
                  .out_stride = kPanelWidth,
                  .prefetch = ahead.empty() ? panel : ahead.data(),
                  .prefetch_step = std::min<size_t>(ceil_div(ahead.size(), lines), kLineBytes)};
  if (tile.lines > 0) (*tiles_)(rows.size(), tile);
  if (ends_in_half) multiply_half_line(tile, rows.size());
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

}  // namespace lockstep::cpu
