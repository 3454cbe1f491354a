#pragma once

#include <array>

#include "cpu/stages/stage.h"

namespace lockstep::cpu {

using Bytes = std::span<const std::byte>;

inline constexpr size_t kTileFloats = kMaxTileRows * kPanelWidth;

/// The rows of one matrix times panels of weights. Dense layers and experts are both made of it.
class Product {
 public:
  Product(const KernelSet& kernels, const Matrix& in)
      : tiles_(&kernels.tiles(in.type.dtype)),
        in_(in),
        panel_bytes_(cpu::panel_bytes(in.type.dtype, in.type.width)) {}

  const Matrix& in() const { return in_; }
  Bytes panel(const std::byte* matrix, int64_t index) const {
    return {matrix + index * panel_bytes_, panel_bytes_};
  }

  /// The work of multiplying by a matrix with that many outputs.
  Work work(int64_t rows, int64_t outputs) const {
    const auto weights = static_cast<double>(outputs * in_.type.width);
    const auto bytes = static_cast<double>(size_of(in_.type.dtype));
    return {2 * weights * static_cast<double>(rows), rows > 0 ? weights * bytes : 0};
  }

  /// Takes the panels through all the rows, so their weights come from memory once and from the L2
  /// cache after that. After each tile it calls use(rows of the tile), with panel i's results at
  /// `sums + i * kTileFloats`. Spreading the prefetch of `ahead` over all the tiles keeps memory
  /// busy while we compute.
  template <size_t kPanels, typename Use>
  void run(Range rows, const std::array<Bytes, kPanels>& panels,
           const std::array<Bytes, kPanels>& ahead, float* sums, const Use& use) const {
    const int64_t tile_count = ceil_div(rows.size(), tiles_->max_rows);
    for (int64_t tile = 0; tile < tile_count; ++tile) {
      const Range tile_rows = even_share(rows.size(), tile_count, tile).shifted(rows.begin);
      for (size_t i = 0; i < kPanels; ++i) {
        const Range share = even_share(ahead[i].size(), tile_count, tile);
        multiply(panels[i].data(), tile_rows, ahead[i].subspan(share.begin, share.size()),
                 sums + i * kTileFloats);
      }
      use(tile_rows);
    }
  }

 private:
  void multiply(const std::byte* panel, Range rows, Bytes ahead, float* sums) const;
  void multiply_half_line(Tile tile, int64_t rows) const;

  const TileKernels* tiles_;
  Matrix in_;
  size_t panel_bytes_;
};

inline Work& operator+=(Work& total, const Work& more) {
  total.flops += more.flops;
  total.bytes += more.bytes;
  return total;
}

}  // namespace lockstep::cpu
