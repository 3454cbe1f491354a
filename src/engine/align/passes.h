#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "base/range.h"
#include "lockstep/plugin/batch.h"

namespace lockstep::engine {

/// Cuts whole sequences into launches of at most `max_rows` rows, as a scheduler cuts prompts.
struct Passes {
  struct Pass {
    Range rows;
    std::vector<Chunk> chunks;
  };

  Passes(std::span<const int32_t> lengths, int max_rows, int32_t adapter) {
    int64_t row = 0;
    for (const int32_t length : lengths) {
      for (int32_t position = 0; position < length;) {
        if (row % max_rows == 0) passes.push_back({.rows = {row, row}});
        const auto first_row = static_cast<int32_t>(row % max_rows);
        const int32_t rows = std::min(length - position, max_rows - first_row);
        passes.back().chunks.push_back(
            {first_row, rows, position, blocks, adapter, blocks, states});
        position += rows;
        passes.back().rows.end = row += rows;
      }
      blocks += static_cast<int32_t>(ceil_div(length, kBlockTokens));
      ++states;
    }
  }

  std::vector<Pass> passes;
  /// The sequences take this many KV blocks in order, so the block table is 0, 1, 2 and so on.
  int32_t blocks = 0;
  int32_t states = 0;  ///< One for each sequence.
};

}  // namespace lockstep::engine
