#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "cpu/layout/panel.h"
#include "lockstep/tensor.h"

namespace lockstep::cpu {

inline constexpr int kMaxTileRows = 12;

/// A tile is the smallest matrix product: out[rows, 32] (+)= in[rows, depth] x one panel. Linear
/// layers and attention are both made of tiles.
struct Tile {
  const std::byte* in = nullptr;  ///< In the panel's dtype.
  size_t in_stride = 0;           ///< In bytes.
  const std::byte* panel = nullptr;
  int64_t lines = 0;  ///< Without the line of an int8 panel's scales.
  float* out = nullptr;
  size_t out_stride = 0;  ///< In floats.
  /// Adds to the sums that are in `out`. Not for int8. AMX sums 16 lines at a time, so a depth may
  /// be cut elsewhere only if every layout cuts it there.
  bool accumulate = false;
  /// Memory that is needed next, fetched `prefetch_step` bytes per line (at most a line's own
  /// size).
  const std::byte* prefetch = nullptr;
  size_t prefetch_step = 0;
};

/// One kernel per number of rows. All compute a row's outputs by the same chain of operations.
struct TileKernels {
  int max_rows = 0;
  std::array<void (*)(const Tile&), kMaxTileRows> by_rows{};

  void operator()(int64_t rows, const Tile& tile) const { by_rows[rows - 1](tile); }
};

/// A tile for each of some panels, which lie anywhere in memory. If the tile accumulates, they
/// continue one another's depth. Otherwise their outputs lie side by side.
struct TileChain {
  Tile tile;  ///< Without its panel and its prefetch.
  const std::byte* const* panels = nullptr;
  const std::byte* const* prefetches = nullptr;  ///< As many, and of the same size.
  size_t count = 0;
  size_t offset = 0;  ///< From each address in both lists.
};

/// One for each number of rows, with the bits of the tiles one by one.
using ChainKernels = std::array<void (*)(const TileChain&), kMaxTileRows>;

/// Lines of a coded panel, of one block in FP8 or of whole blocks in MXFP4; see coded_panel.h.
struct CodeLines {
  const std::byte* codes = nullptr;
  int64_t lines = 0;
  const std::byte* scales = nullptr;    ///< Without any, FP8 also keeps its NaN.
  std::byte* out = nullptr;             ///< Lines of bfloat16.
  const std::byte* prefetch = nullptr;  ///< As in Tile.
  size_t prefetch_step = 0;
};

/// The running softmaxes of some queries.
struct Softmaxes {
  static constexpr int kCapacity = 2 * kMaxTileRows;

  int count = 0;
  int visible[kCapacity];  ///< How many of the next scores each sees.
  float* max = nullptr;
  float* total = nullptr;
  float decay[kCapacity];  ///< What the last scores have scaled the earlier weights by.
};

/// An op::RmsNorm, with its address resolved.
struct Norm {
  const float* scale = nullptr;
  float epsilon = 0;
  float offset = 0;
};

/// One token's turn at one panel of a head's state, which has a line of 32 values for each element
/// of the key.
struct DeltaStep {
  float* state = nullptr;
  const float* query = nullptr;
  const float* key = nullptr;
  size_t key_dim = 0;
  float decay = 1;
  float beta = 0;
  float* values = nullptr;  ///< 32 of them, which become the outputs.
};

/// How some values compare with a pivot.
struct Tally {
  int64_t above = 0;
  int64_t equal = 0;
  double sum_above = 0;
};

/// All the vector code for one instruction set. An element's result never depends on its place in
/// the array, and a sum depends only on the array, not on its address. Outputs may be inputs.
struct KernelSet {
  std::string_view name;
  TileKernels float32_tiles;
  TileKernels bfloat16_tiles;
  TileKernels int8_tiles;
  ChainKernels bfloat16_chains{};  ///< Null unless they are faster than those tiles.
  /// These fail, and return false, at a scale near either end of bfloat16's range. The first gives
  /// all outputs the first scale.
  bool (*decode_fp8)(const CodeLines& run);
  bool (*decode_mxfp4)(const CodeLines& run);

  /// Copies, rounding to `dtype` (float32 or bfloat16).
  void (*store)(void* out, Dtype dtype, const float* x, size_t n);
  /// These two take the first `n` of each row's 32 sums in a tile. `stride` is in bytes.
  void (*store_tile)(std::byte* out, size_t stride, Dtype dtype, const float* tile, size_t rows,
                     size_t n);
  void (*add_to_tile)(float* tile, const float* bias, size_t rows, size_t n);
  /// From float32 or bfloat16. The last block is padded with zeros.
  void (*quantize)(Int8Block* out, const std::byte* x, Dtype dtype, size_t n);
  void (*add)(float* out, const float* a, const float* b, size_t n);
  /// sum += x * factor
  void (*add_scaled)(float* sum, const float* x, float factor, size_t n);
  /// sum += a * b
  void (*add_products)(float* sum, const float* a, const float* b, size_t n);
  void (*scale)(float* x, float factor, size_t n);
  /// Subtracts the mean.
  void (*center)(float* out, const float* x, size_t n);
  void (*rms_norm)(float* out, const float* x, const Norm& norm, size_t n);
  void (*sigmoid)(float* out, const float* x, size_t n);
  void (*gelu)(float* out, const float* x, size_t n);
  void (*gated_silu)(float* out, const float* gate, const float* up, size_t n);
  void (*gated_gelu)(float* out, const float* gate, const float* up, size_t n);
  /// See op::Experts::Clamp.
  void (*gated_clamped)(float* out, const float* gate, const float* up, float alpha, float limit,
                        size_t n);
  /// out = sigmoid(gate) * x
  void (*sigmoid_gate)(float* out, const float* gate, const float* x, size_t n);
  /// out = cap * tanh(x * factor / cap)
  void (*soft_cap)(float* out, const float* x, float factor, float cap, size_t n);
  void (*delta_step)(const DeltaStep& step);
  /// Turns each pair (x[i], x[i + n / 2]); `angles` holds n / 2 cosines, then the sines.
  void (*rotate)(float* out, const float* x, const float* angles, size_t n);

  /// Returns NaN if any element is NaN.
  float (*max)(const float* x, size_t n);
  float (*sum)(const float* x, size_t n);
  /// out = exp((x - shift) * factor), for x <= shift; 0 below e^-80. Returns the sum.
  float (*exp_sum)(float* out, const float* x, float shift, float factor, size_t n);
  /// Turns each row's next scores into exp((score - max) * factor), in place and in `dtype`, and
  /// fills their last 32 up with zeros.
  void (*weigh_scores)(Softmaxes& rows, float* scores, size_t stride, float factor, Dtype dtype);
  Tally (*tally)(const float* x, float pivot, size_t n);
  /// Keeps the elements above (or below) the pivot, in order, and counts them. `out` needs
  /// kVectorSlack floats more than it gets.
  size_t (*keep_side)(float* out, const float* x, float pivot, bool above, size_t n);
  /// The index of the first element >= threshold, or n.
  size_t (*find_at_least)(const float* x, float threshold, size_t n);
  void (*replace_below)(float* x, float threshold, float replacement, size_t n);

  const TileKernels& tiles(Dtype dtype) const {
    if (dtype == Dtype::kI8) return int8_tiles;
    return dtype == Dtype::kBF16 ? bfloat16_tiles : float32_tiles;
  }
};

inline constexpr size_t kVectorSlack = 16;

/// The kernel sets that this CPU runs and LOCKSTEP_CPU_ISA allows, slowest first.
std::vector<KernelSet> available_kernel_sets();

}  // namespace lockstep::cpu
