#pragma once

#include "cpu/layout/kv_layout.h"
#include "cpu/stages/key_runs.h"
#include "cpu/stages/stage.h"

namespace lockstep::cpu {

/// One KV head's part of every block.
struct KvHead {
  const std::byte* base = nullptr;
  size_t block_stride = 0;

  const std::byte* block(int32_t id) const { return base + id * block_stride; }
};

/// The addresses of one head in the blocks of a run.
class HeadBlocks {
 public:
  HeadBlocks(const KvHead& head, const int32_t* table, Range blocks) {
    for (int64_t i = blocks.begin; i < blocks.end; ++i) starts_[count_++] = head.block(table[i]);
  }

  std::span<const std::byte* const> starts() const { return {starts_, count_}; }

 private:
  const std::byte* starts_[kSpanBlocks] = {};
  size_t count_ = 0;
};

/// Some queries that read one KV head, with a running softmax each.
///
/// A query sees the same arithmetic whatever shares its bundle: keys that lie in its future, or
/// before its window, get the weight 0, which changes no sum.
class QueryBundle {
 public:
  /// All of them take their turns at a span while it is in the L2 cache.
  static constexpr int kCapacity = 96;

  /// As in op::PagedAttention.
  struct Scoring {
    float scale = 1;
    float soft_cap = 0;
  };

  static size_t scratch_floats(const KvLayout& layout);

  QueryBundle(const KernelSet& kernels, const KvLayout& layout, const Scoring& scoring,
              float* scratch);

  void add_query(const std::byte* query, const Sight& sight, std::byte* out);
  /// Of the query that was added last.
  void add_sink(float score);

  /// `afterwards` is what its thread is likely to read next.
  void attend(const KvHead& head, const HeadBlocks& afterwards);

 private:
  // An odd number of cache lines, so that a tile's rows don't compete for the same cache sets.
  static constexpr size_t kScoreStride = kSpanTokens + kCacheLine / sizeof(float);

  // As many queries of a run as have their scores in the L1 cache together.
  struct Turn {
    Range rows;
    int span;
    int64_t first_block;  // Counted from the span's start.
    size_t blocks;
    const std::byte* const* reads;       // The blocks' keys, and then their values.
    const std::byte* const* prefetches;  // One for each of those, and some to touch after them.
  };

  void take_turns(const KeyRun& run, const HeadBlocks& blocks, const HeadBlocks& next);
  void multiply(int64_t rows, const TileChain& chain) const;
  void convert(Tile& tile, size_t offset) const;
  void score(const Turn& turn) const;
  int hide_keys(const Sight& sight, int span, float* scores) const;
  void weigh(const Turn& turn);
  void add_values(const Turn& turn) const;

  const KernelSet& kernels_;
  const TileKernels& tiles_;
  const KvLayout& layout_;
  bool converts_;  // Whether panels have to be decoded or transposed for the tiles.
  Scoring scoring_;
  float factor_;  // By which the softmax still has to multiply the scores.
  size_t head_stride_;
  std::byte* transposed_;
  std::byte* decoded_;
  float* scores_;  // They become the weights in place, in the cache's dtype.
  float* queries_;
  float* sums_;
  int count_ = 0;
  Sight sights_[kCapacity];
  std::byte* outs_[kCapacity];
  float max_[kCapacity];
  float total_[kCapacity];
};

}  // namespace lockstep::cpu
