#include "cpu/stages/batch_index.h"

#include <algorithm>

namespace lockstep::cpu {
namespace {

// A larger cohort would fill the tiles no better.
constexpr int64_t kMaxJoinedRows = 8;

}  // namespace

BatchIndex::BatchIndex(int max_rows, int tile_rows, int threads)
    : tile_rows_(tile_rows), threads_(threads), adapters_(max_rows), output_adapters_(max_rows) {
  tokens_.reserve(max_rows);
  segments_.reserve(max_rows);
  cohorts_.reserve(max_rows);
}

void BatchIndex::index(const Batch& batch) {
  tokens_.clear();
  segments_.clear();
  cohorts_.clear();
  for (Chunk rest : batch.chunks) {
    while (rest.rows > 0) {
      Chunk segment = rest;
      segment.rows = std::min(rest.rows, kBlockTokens - rest.position % kBlockTokens);
      add_segment(batch, segment);
      rest.first_row += segment.rows;
      rest.position += segment.rows;
      rest.rows -= segment.rows;
    }
  }
  sort_by_adapter(batch);
}

void BatchIndex::add_segment(const Batch& batch, const Chunk& segment) {
  const auto table = batch.block_table.subspan(segment.table_offset);
  const int64_t most = std::min(kMaxJoinedRows, ceil_div(std::ssize(batch.tokens), threads_));
  const bool joins = !cohorts_.empty() && !table.empty() &&
                     cohorts_.back().size() + segment.rows <= most &&
                     tokens_.back().blocks[0] == table[0];
  if (!joins) cohorts_.push_back({segment.first_row, segment.first_row});
  cohorts_.back().end += segment.rows;
  segments_.push_back(segment);
  const int32_t* window_table = batch.block_table.subspan(segment.window_table_offset).data();
  for (int32_t i = 0; i < segment.rows; ++i)
    tokens_.push_back({table.data(), window_table, segment.position + i, segment.adapter});
}

void BatchIndex::sort_by_adapter(const Batch& batch) {
  adapters_.clear();
  for (int32_t row = 0; row < std::ssize(tokens_); ++row) adapters_.add(row, tokens_[row].adapter);
  for (int32_t row = 0; row < std::ssize(batch.samples); ++row)
    adapters_.add(row, batch.samples[row].adapter);
  adapters_.cut_tiles(tile_rows_);

  output_adapters_.clear();
  for (int32_t row = 0; !tokens_.empty() && row < std::ssize(batch.output_rows); ++row)
    output_adapters_.add(row, tokens_[batch.output_rows[row]].adapter);
  output_adapters_.cut_tiles(tile_rows_);
}

}  // namespace lockstep::cpu
