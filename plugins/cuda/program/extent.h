#pragma once

#include <bit>
#include <vector>

#include "runtime/sizes.h"

namespace lockstep::gpu {

/// The padded numbers of rows that a launch's grids, collectives and library calls are sized for.
struct Extent {
  int inputs = 0;
  int outputs = 0;  ///< Of the values that have ValueType::output_rows.
};

/// Larger batches keep the device busy for longer than it takes to launch their kernels one by one.
inline constexpr int kMaxGraphRows = 512;

/// The next of a fixed set of sizes, which from 64 on are at most a quarter apart.
constexpr int pad_rows(int rows, int max_rows) {
  const auto octave = static_cast<int>(std::bit_floor(static_cast<unsigned>(rows)));
  return lesser(round_up(rows, rows <= 8 ? 8 : greater(octave / 4, 16)), max_rows);
}

inline std::vector<int> padded_row_counts(int max_rows) {
  std::vector<int> counts = {pad_rows(1, max_rows)};
  while (counts.back() < max_rows) counts.push_back(pad_rows(counts.back() + 1, max_rows));
  return counts;
}

}  // namespace lockstep::gpu
