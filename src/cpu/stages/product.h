#pragma once

#include <array>
#include <utility>

#include "cpu/layout/coded_panel.h"
#include "cpu/stages/stage.h"

namespace lockstep::cpu {

inline constexpr size_t kTileFloats = kMaxTileRows * kPanelWidth;

/// The rows of one matrix times panels of weights. Dense layers and experts are both made of it.
class Product {
 public:
  Product(const KernelSet& kernels, const Matrix& in)
      : kernels_(&kernels),
        tiles_(&kernels.tiles(in.type.dtype)),
        in_(in),
        panel_bytes_(cpu::panel_bytes(in.type.dtype, in.type.width)) {}

  const Matrix& in() const { return in_; }
  /// Of a plain matrix.
  Bytes panel(const std::byte* matrix, int64_t index) const {
    return {matrix + index * panel_bytes_, panel_bytes_};
  }

  /// The scratch memory that each panel of such a matrix is decoded into. Decoding may write a
  /// line past the panel's end.
  size_t room_floats(Coding coding) const {
    return coding == Coding::kNone ? 0 : (panel_bytes_ + kLineBytes) / sizeof(float);
  }

  /// The work of multiplying by a matrix with that many outputs.
  Work work(int64_t rows, int64_t outputs, Coding coding = Coding::kNone) const {
    const auto weights = static_cast<double>(outputs * in_.type.width);
    const double bytes = coding == Coding::kNone ? static_cast<double>(size_of(in_.type.dtype))
                                                 : 1.0 / codes_per_byte(coding);
    return {2 * weights * static_cast<double>(rows), rows > 0 ? weights * bytes : 0};
  }

  /// Takes the panels through all the rows, so their weights come from memory once and from the L2
  /// cache after that. After each tile it calls use(rows of the tile), with panel i's results at
  /// `sums + i * kTileFloats`. Spreading the prefetch of `ahead` over all the tiles keeps memory
  /// busy while we compute. `room` has room_floats() for each panel.
  template <size_t kPanels, typename Use>
  void run(Range rows, std::array<Panel, kPanels> panels, const std::array<Panel, kPanels>& ahead,
           float* sums, const Use& use, float* room = nullptr) const {
    const int64_t tile_count = ceil_div(rows.size(), tiles_->max_rows);
    for (Panel& panel : panels) {
      if (panel.coding == Coding::kNone || (tile_count == 1 && !ends_in_half())) continue;
      float* const own = std::exchange(room, room + room_floats(panel.coding));
      panel = decode_whole(panel, reinterpret_cast<std::byte*>(own));
    }
    for (int64_t tile = 0; tile < tile_count; ++tile) {
      const Range tile_rows = even_share(rows.size(), tile_count, tile).shifted(rows.begin);
      for (size_t i = 0; i < kPanels; ++i) {
        const Range share = even_share(ahead[i].bytes.size(), tile_count, tile);
        const Bytes next = tile_count == 1 ? just_ahead(panels[i].bytes)
                                           : ahead[i].bytes.subspan(share.begin, share.size());
        if (panels[i].coding == Coding::kNone) {
          multiply(panels[i].bytes.data(), tile_rows, next, sums + i * kTileFloats);
        } else {
          multiply_coded(panels[i], tile_rows, next, sums + i * kTileFloats,
                         reinterpret_cast<std::byte*>(room));
        }
      }
      use(tile_rows);
    }
  }

 private:
  // A lone tile waits for memory, which is a fifth faster if the prefetch stays near the loads. A
  // matrix's panels follow one another, and a prefetch past its end does no harm.
  static Bytes just_ahead(Bytes panel) { return {panel.data() + (8 << 10), panel.size()}; }

  bool ends_in_half() const { return in_.type.dtype == Dtype::kBF16 && in_.type.width % 2 != 0; }
  void multiply(const std::byte* panel, Range rows, Bytes ahead, float* sums) const;
  void multiply_half_line(Tile tile, int64_t rows) const;
  void multiply_coded(const Panel& panel, Range rows, Bytes ahead, float* sums,
                      std::byte* room) const;
  Panel decode_whole(const Panel& panel, std::byte* room) const;
  void decode(const Panel& panel, int64_t first, std::byte* out, const std::byte* prefetch,
              size_t prefetch_step) const;

  const KernelSet* kernels_;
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
