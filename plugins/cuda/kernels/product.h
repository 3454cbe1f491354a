#pragma once

#include <lockstep/plugin/coding.h>

#include "kernels/activation.h"
#include "kernels/device_batch.h"

namespace lockstep::gpu {

/// One matrix of a product, and where its results go.
struct Factor {
  const Bf16* matrix = nullptr;  ///< [out.width][padded(depth)], or a CodedMatrix's bytes.
  const float* bias = nullptr;
  const Bf16* up = nullptr;  ///< With Epilogue::kGated, `matrix` is the gate.
  const float* up_bias = nullptr;
  Matrix out;
  int depth = 0;
  int first_input = 0;  ///< The column of x at which its depth starts: a multiple of 8.
  float scale = 1;
  int lead_rows = 0;  ///< These two are as in Weight.
  int up_lead_rows = 0;
};

enum class Epilogue : uint8_t {
  kFloat,
  kBfloat16,
  kGated,      ///< The activation of gate and up, as bfloat16.
  kAddScaled,  ///< Adds scale * sum to the float that is there.
};

/// x times several matrices. Each output is one chain of tensor-core steps over the depth, in
/// order, so its bits depend on neither the tile, nor the other rows, nor a rank's columns.
struct Product {
  static constexpr int kMaxFactors = 3;

  Matrix x;
  Epilogue epilogue = Epilogue::kFloat;
  Activation activation;

  /// The matrices are these, or those of a table whose widest has `table_width` outputs.
  Factor factors[kMaxFactors];
  const Factor* table = nullptr;
  int factor_count = 0;
  int table_width = 0;

  /// Either every matrix takes these rows, or each job names one of the table and some entries.
  const RowRange* rows = nullptr;
  const RowJobs* jobs = nullptr;
  /// An entry is an output's row. Its input's row is the entry divided by this.
  int entries_per_input = 1;

  /// Of all its matrices. Only the kernel for all GPUs takes coded ones.
  Coding coding = Coding::kNone;

  int row_tiles = 0;  ///< Set by multiply().
};

struct TileShape {
  int rows = 0;
  int columns = 0;

  bool operator==(const TileShape&) const = default;
};

/// From the narrowest, which fill the card when rows are few, to the most efficient.
inline constexpr TileShape kTiles[] = {{8, 16}, {32, 16}, {64, 32}, {64, 64}, {128, 128}};
inline constexpr int kTileCount = std::size(kTiles);

/// A bound on the jobs of that many entries, which are spread over some factors.
constexpr int most_jobs(int entries, int factors, int tile) {
  return factors == 0 ? 0 : lesser(entries, entries / kTiles[tile].rows + factors);
}

/// A good tile for at most that many rows, without measuring.
int guess_tile(const Driver& driver, const Product& product, int rows);

/// `row_tiles` bounds the tiles of rows, or the jobs.
void multiply(Driver& driver, Product product, int tile, int row_tiles);

}  // namespace lockstep::gpu
