#pragma once

#include "cuda/devices.h"
#include "program/attention_plan.h"
#include "program/dense_product.h"

/// Single kernels on random values, for the tests of their bits and of their cost.
namespace lockstep::gpu {

struct RandomProduct {
  RandomProduct(int row_count, int column_count, int product_depth, int spread);

  /// The bits of the padded rows.
  std::vector<uint32_t> run(Bench& bench, int tile) const;
  /// As the halves of a gated product, or as three factors of which one has a bias.
  DenseProduct cut_up(Bench& bench, bool is_gated) const;

  int rows;
  int columns;
  int depth;
  std::vector<Bf16> x;
  std::vector<Bf16> weights;
};

/// Sequences whose KV is all there. They have the first `shared_blocks` in common.
class RandomAttention {
 public:
  static constexpr int kBlocksEach = 20;

  RandomAttention(Bench& bench, const KvShape& shape, int heads, int sequences, int shared_blocks);

  /// From now on it has that window, a soft cap and sinks.
  void add_window(int window);

  /// Rows of a sequence, from a position on.
  struct Rows {
    int sequence = 0;
    int position = 0;
    int count = 1;
  };

  /// Each row's output. With no room for `partials`, no sequence is split.
  std::vector<std::vector<Bf16>> run(const std::vector<Rows>& work, int partials);
  /// The same in float64, for one row.
  std::vector<double> exact(int sequence, int position) const;
  /// Fills the rest of that position's KV block with NaN.
  void poison_after(int sequence, int position);
  /// Likewise all blocks before that position's.
  void poison_before(int sequence, int position);
  const AttentionGeometry& geometry() const { return geometry_; }

 private:
  std::vector<Bf16> queries_of(int sequence, int position) const;
  int block_of(int sequence, int position) const;

  Bench& bench_;
  int shared_blocks_;
  std::vector<Bf16> cache_;
  std::vector<int32_t> block_table_;
  std::vector<float> sinks_;
  Attention attention_;
  AttentionShape shape_;
  AttentionGeometry geometry_;
};

}  // namespace lockstep::gpu
