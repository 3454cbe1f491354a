#pragma once

#include <span>
#include <vector>

#include "cpu/stages/adapter_rows.h"
#include "cpu/stages/key_runs.h"
#include "lockstep/plugin/program.h"

namespace lockstep::cpu {

/// What all layers look up about a batch's rows, worked out once a launch and without allocating.
class BatchIndex {
 public:
  BatchIndex(int max_rows, int tile_rows, int threads);

  /// The batch must outlive the next lookups.
  void index(const Batch& batch);

  /// The batch's chunks, cut so that each lies inside one KV block.
  std::span<const Chunk> segments() const { return segments_; }
  /// Rows that attend together: a segment, or a few short ones whose sequences start with the same
  /// KV block, as the samples of one prompt do.
  std::span<const Range> cohorts() const { return cohorts_; }

  int32_t position(int64_t row) const { return tokens_[row].position; }
  Sight sight(int64_t row, int window) const {
    const Token& token = tokens_[row];
    return {window > 0 ? token.window_blocks : token.blocks, first_key(token.position, window),
            token.position};
  }

  const AdapterRows& adapter_rows(const ValueType& type) const {
    return type.output_rows ? output_adapters_ : adapters_;
  }

 private:
  struct Token {
    const int32_t* blocks;
    const int32_t* window_blocks;
    int32_t position;
    int32_t adapter;
  };

  void add_segment(const Batch& batch, const Chunk& segment);
  void sort_by_adapter(const Batch& batch);

  int tile_rows_;
  int threads_;
  std::vector<Token> tokens_;
  std::vector<Chunk> segments_;
  std::vector<Range> cohorts_;
  AdapterRows adapters_;
  AdapterRows output_adapters_;
};

}  // namespace lockstep::cpu
