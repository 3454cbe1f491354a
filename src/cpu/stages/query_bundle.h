#pragma once

#include "cpu/layout/kv_layout.h"
#include "cpu/stages/stage.h"

namespace lockstep::cpu {

/// One KV head's part of every block.
struct KvHead {
  const std::byte* base = nullptr;
  size_t block_stride = 0;

  const std::byte* block(int32_t id) const { return base + id * block_stride; }
};

/// Some queries that read one KV head, with a running softmax each, over spans of keys that are
/// aligned to absolute positions.
///
/// The heads of a group, the tokens of a prefill and the samples of a prompt share each load of a
/// block that they have in common. A query sees the same arithmetic whatever shares its bundle:
/// keys that lie in its future, or before its window, get the weight 0, which changes no sum.
class QueryBundle {
 public:
  static constexpr int kCapacity = Softmaxes::kCapacity;

  /// As in op::PagedAttention.
  struct Scoring {
    float scale = 1;
    float soft_cap = 0;
    int window = 0;
  };

  static size_t scratch_floats(const KvLayout& layout);

  QueryBundle(const KernelSet& kernels, const KvLayout& layout, const Scoring& scoring,
              float* scratch);

  /// The query sees the keys up to `position`, in the blocks that `blocks` lists.
  void add_query(const std::byte* query, int32_t position, const int32_t* blocks, std::byte* out);
  /// Of the query that was added last.
  void add_sink(float score);

  /// `afterwards` is what to prefetch last.
  void attend(const KvHead& head, const std::byte* afterwards);

 private:
  static constexpr int kSpanBlocks = 8;
  // An odd number of cache lines, so that a tile's rows don't compete for the same cache sets.
  static constexpr size_t kScoreStride = kSpanBlocks * kBlockTokens + kCacheLine / sizeof(float);

  // Consecutive rows that read the same blocks.
  struct Sequence {
    const int32_t* blocks;
    int first_block;
    int block_count;
    int first_row;
    int rows;
  };

  // One block of a span, and consecutive rows that read it.
  struct Pass {
    const std::byte* block;
    int index;
    int first_row;
    int rows;
  };

  std::span<const Pass> plan_span(const KvHead& head, int first_block);
  void multiply(int rows, Tile tile, const std::byte* ahead) const;
  void score(std::span<const Pass> passes) const;
  int hide_keys(int row, int span_start);
  void weigh(int span_start);
  void add_values(std::span<const Pass> passes, const std::byte* afterwards) const;

  const KernelSet& kernels_;
  const TileKernels& tiles_;
  const KvLayout& layout_;
  Scoring scoring_;
  float factor_;  // By which the softmax still has to multiply the scores.
  size_t head_stride_;
  std::byte* value_panel_;
  float* scores_;  // They become the weights in place, in the cache's dtype.
  float* queries_;
  float* sums_;
  Softmaxes rows_;
  int32_t positions_[kCapacity];
  std::byte* outs_[kCapacity];
  Sequence sequences_[kCapacity];
  Pass passes_[kCapacity * kSpanBlocks];
  int sequence_count_ = 0;
};

}  // namespace lockstep::cpu
