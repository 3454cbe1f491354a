// Attention over a paged cache, through the steps that a scheduler would make.

#include <algorithm>
#include <cmath>

#include "base/range.h"
#include "platform/rig.h"

namespace lockstep::conformance {
namespace {

constexpr int kBlocks = 64;
constexpr int kHeadDim = 12;

// Scores and weights are rounded on the way, and a platform may do that at other places.
double attention_tolerance(const Rig& rig) {
  return rig.compute() == Dtype::kF32 ? 4 * kFloat32Sums : 3 * kBfloat16Step;
}

// The middle one of three layers, in memory that is full of NaN.
KvCache make_cache(Rig& rig, int heads, int head_dim, int latent_dim = 0) {
  const KvShape shape{rig.compute(), heads, head_dim, latent_dim};
  const size_t bytes = rig.platform().kv_block_bytes(shape);
  const Location start = rig.memory(3 * bytes * kBlocks, MemoryTag::kKvCache);
  rig.platform().upload(start, std::vector(3 * bytes * kBlocks, std::byte{0xFF}));
  return {shape, start + bytes, 3 * bytes};
}

Value make_angles(Rig& rig, int rotary_dim) {
  op::RotaryAngles angles{.scale = 1.1F};
  for (int i = 0; i < rotary_dim / 2; ++i) angles.frequencies.push_back(std::pow(0.3F, i));
  return rig.recorder().record(angles);
}

// Sequences, whose blocks lie in no order.
class Sequences {
 public:
  Sequences(Rig& rig, const KvCache& cache) : rig_(rig), cache_(cache) {}

  // Each pair is a sequence and its new tokens.
  void step(const std::vector<std::pair<int, int>>& work) {
    std::vector<TokenId> tokens;
    std::vector<Chunk> chunks;
    std::vector<int32_t> table;
    for (const auto& [number, rows] : work) {
      Sequence& sequence = sequences_[number];
      chunks.push_back({static_cast<int32_t>(tokens.size()), rows, sequence.length,
                        static_cast<int32_t>(table.size())});
      for (int i = 0; i < rows; ++i) tokens.push_back((sequence.length++ * 7 + number) % kMaxRows);
      while (std::ssize(sequence.blocks) < ceil_div(sequence.length, kBlockTokens))
        sequence.blocks.push_back(new_block());
      table.insert(table.end(), sequence.blocks.begin(), sequence.blocks.end());
    }
    rig_.launch({.tokens = tokens, .chunks = chunks, .block_table = table});
  }

  // The two share all blocks but the last.
  void fork(int parent, int child) {
    int32_t& last = (sequences_[child] = sequences_[parent]).blocks.back();
    const int32_t source = std::exchange(last, new_block());
    rig_.platform().copy(cache_.location + last * cache_.block_stride,
                         cache_.location + source * cache_.block_stride,
                         rig_.platform().kv_block_bytes(cache_));
  }

  // As after rejected drafts.
  void take_back(int number, int tokens) { sequences_[number].length -= tokens; }

  void run_a_job() {
    step({{0, 150}, {1, 1}, {2, 9}});
    step({{3, 32}, {0, 120}, {1, 1}});
    fork(0, 4);
    step({{4, 1}, {3, 1}, {2, 1}, {1, 1}, {0, 4}});
    take_back(0, 3);
    step({{0, 1}, {1, 33}, {4, 1}});
    step({});
    step({{0, 1}, {4, 1}});
  }

 private:
  struct Sequence {
    int32_t length = 0;
    std::vector<int32_t> blocks;
  };

  int32_t new_block() { return ++blocks_taken_ * 27 % kBlocks; }

  Rig& rig_;
  KvCache cache_;
  std::map<int, Sequence> sequences_;
  int32_t blocks_taken_ = 0;
};

struct Heads {
  int queries = 0;
  int keys = 0;
  int first = 0;
  int group_size = 1;
  bool has_norms = false;
  int dim = kHeadDim;
};

KvCache record_attention(Rig& rig, const Heads& heads) {
  const int64_t width = int64_t{heads.queries} * heads.dim;
  op::RotaryKvWrite write{make_cache(rig, heads.keys, heads.dim)};
  if (heads.has_norms) {
    write.query_norm = {rig.vector(heads.dim), 1e-6F};
    write.key_norm = {rig.vector(heads.dim), 1e-6F};
  }
  const Value q = rig.input(width);
  const Value k = rig.input(int64_t{heads.keys} * heads.dim);
  const Value v = rig.input(int64_t{heads.keys} * heads.dim);
  Recorder& r = rig.recorder();
  const Value rotated = r.record(write, {q, k, v, make_angles(rig, heads.dim)});
  rig.watch(rotated, width);
  const float scale = 1 / std::sqrt(static_cast<float>(heads.dim));
  rig.watch(
      r.record(op::PagedAttention{write.cache, heads.first, heads.group_size, scale}, {rotated}),
      width, attention_tolerance(rig));
  return write.cache;
}

TEST_P(Conformance, RotaryAnglesAtFarPositions) {
  compare([](Rig& rig) {
    rig.watch_float32(make_angles(rig, kHeadDim), kHeadDim);
    const std::vector<Chunk> chunks = {{0, 3, 0}, {3, 2, 131'000}};
    rig.launch({.tokens = count_from(0, 5), .chunks = chunks});
  });
}

TEST_P(Conformance, PagedAttention) {
  // The last is a rank that has only some heads of its two groups.
  for (const Heads& heads : {Heads{2, 2}, Heads{6, 2, 0, 3, true}, Heads{3, 2, 2, 3}}) {
    SCOPED_TRACE(heads.queries);
    compare([&](Rig& rig) { Sequences(rig, record_attention(rig, heads)).run_a_job(); });
  }
}

struct LatentHeads {
  int latent = 0;
  int rotary = 0;
  int plain = 0;
  int value = 0;
  bool rotates_neighbours = true;
};

KvCache record_latent_attention(Rig& rig, const LatentHeads& heads) {
  constexpr int64_t kHeads = 3;
  const auto [latent, rotary, plain, value, rotates_neighbours] = heads;
  op::LatentAttention attention{make_cache(rig, 1, latent + rotary, latent),
                                {rig.vector(latent), 1e-6F},
                                {},
                                rotates_neighbours,
                                1 / std::sqrt(static_cast<float>(plain + rotary))};
  for (int head = 0; head < kHeads; ++head) {
    attention.heads.push_back(
        {rig.matrix(rig.compute(), latent, plain), rig.matrix(rig.compute(), value, latent)});
  }
  const Value q = rig.input(kHeads * (plain + rotary));
  const Value kv = rig.input(latent + rotary);
  rig.watch(rig.recorder().record(attention, {q, kv, make_angles(rig, rotary)}), kHeads * value,
            attention_tolerance(rig));
  return attention.cache;
}

TEST_P(Conformance, LatentAttention) {
  for (const bool rotates_neighbours : {true, false}) {
    compare([&](Rig& rig) {
      Sequences(rig, record_latent_attention(rig, {22, 6, 10, 14, rotates_neighbours})).run_a_job();
    });
  }
}

// The sizes of real models, for which a platform may have kernels of their own.
TEST_P(Conformance, AttentionWithLargeHeads) {
  const auto run_briefly = [](Rig& rig, const KvCache& cache) {
    Sequences sequences(rig, cache);
    sequences.step({{0, 40}, {1, 1}});
    sequences.step({{0, 1}, {1, 2}});
  };
  for (const int dim : {64, 128, 256}) {
    SCOPED_TRACE(dim);
    compare([&](Rig& rig) { run_briefly(rig, record_attention(rig, {2, 1, 0, 2, true, dim})); });
  }
  compare([&](Rig& rig) { run_briefly(rig, record_latent_attention(rig, {512, 64, 128, 128})); });
}

TEST_P(Conformance, FullAttention) {
  compare([](Rig& rig) {
    constexpr int64_t kWidth = 3 * kHeadDim;
    const Value q = rig.input(kWidth);
    const Value k = rig.input(kWidth);
    const Value v = rig.input(kWidth);
    rig.watch(rig.recorder().record(op::FullAttention{kHeadDim, 0.3F}, {q, k, v}), kWidth,
              attention_tolerance(rig));
    for (const int rows : {1, 36, kMaxRows}) rig.launch(rows);
  });
}

// A platform that doesn't keep the same bits must still come close.
TEST_P(Conformance, ARowDoesNotDependOnItsBatch) {
  const auto last_row = [](const std::vector<std::vector<std::pair<int, int>>>& steps) {
    Rig rig(make_tested_platform(), {}, GetParam());
    Sequences sequences(rig, record_attention(rig, {6, 2, 0, 3}));
    for (const auto& step : steps) sequences.step(step);
    const auto& [values, tolerance] = rig.results().back();
    const bool is_exact = rig.platform().traits().keeps_same_bits;
    return Rig::Result{{values.end() - 6 * kHeadDim, values.end()}, is_exact ? 0 : tolerance};
  };
  const Rig::Result alone = last_row({{{0, 100}}});
  const Rig::Result mixed = last_row({{{1, 40}, {0, 60}}, {{0, 39}}, {{1, 1}, {2, 9}, {0, 1}}});
  for (size_t i = 0; i < alone.values.size(); ++i)
    EXPECT_NEAR(mixed.values[i], alone.values[i], alone.tolerance);
}

}  // namespace
}  // namespace lockstep::conformance
