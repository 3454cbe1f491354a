// What the same bits rest on. These run on a GPU too.

#include "cuda/emulator/tensor_core.h"
#include "cuda/workloads.h"

namespace lockstep::gpu {
namespace {

class Kernels : public testing::TestWithParam<std::string> {
 protected:
  Bench bench_{open_tested_device(GetParam())};
};

INSTANTIATE_TEST_SUITE_P(Cuda, Kernels, testing::ValuesIn(tested_devices()),
                         [](const auto& test) { return test.param; });

// No size is a whole number of tiles, and the depth goes round every pipeline.
TEST_P(Kernels, EveryTileGivesTheSameBits) {
  const RandomProduct product(131, 133, 1077, 12);
  const std::vector<uint32_t> first = product.run(bench_, 0);
  for (int tile = 1; tile < kTileCount; ++tile)
    EXPECT_TRUE(product.run(bench_, tile) == first) << "tile " << tile;
}

// The bytes of each factor's rows, without their padding.
std::vector<std::byte> outputs_of(Bench& bench, const RandomProduct& random, bool is_gated,
                                  const DenseProduct::Method& method) {
  const DenseProduct dense = random.cut_up(bench, is_gated);
  dense.run(bench.driver(), method, random.rows);
  const size_t size = is_gated ? sizeof(Bf16) : sizeof(float);
  std::vector<std::byte> bytes;
  for (const Factor& f : std::span(dense.product.factors, dense.product.factor_count)) {
    const auto all = bench.download<std::byte>(f.out.data, size * random.rows * f.out.stride);
    for (size_t i = 0; i < all.size(); ++i)
      if (i / size % f.out.stride < static_cast<size_t>(f.out.width)) bytes.push_back(all[i]);
  }
  return bytes;
}

// Between them they take each kernel. On the emulator a block takes several tiles.
TEST_P(Kernels, HoppersTilesGiveThoseBitsToo) {
  if (!bench_.driver().properties().is_hopper) GTEST_SKIP() << "it is no Hopper";
  const TileShape tiles[] = {{8, 8},    {8, 64},    {16, 16},  {32, 48},  {64, 32},
                             {64, 96},  {64, 128},  {128, 32}, {128, 48}, {128, 64},
                             {128, 96}, {128, 128}, {128, 256}};
  for (const TileShape& tile : tiles) {
    const RandomProduct product(tile.rows + 3, tile.columns + 54, 5 * kPanelWidth, 12);
    for (const bool is_gated : {false, true}) {
      if (is_gated && tile.columns == 8) continue;
      EXPECT_TRUE(outputs_of(bench_, product, is_gated, tile) ==
                  outputs_of(bench_, product, is_gated, 3))
          << tile.rows << " x " << tile.columns << (is_gated ? ", gated" : "");
    }
  }
}

TEST_P(Kernels, AProductIsOneChainOfHoppersSteps) {
  if (bench_.driver().properties().kernel_set.starts_with("sm_8"))
    GTEST_SKIP() << "Ampere and Ada take other steps";
  for (const int spread : {2, 12, 70}) {
    const RandomProduct product(11, 37, 912, spread);
    const std::vector<uint32_t> found = product.run(bench_, 0);
    for (int i = 0; i < product.rows * padded(product.columns); ++i) {
      const int row = i / padded(product.columns);
      const int column = i % padded(product.columns);
      if (column >= product.columns) {
        ASSERT_EQ(found[i], UINT32_MAX) << "the padding is left alone";
        continue;
      }
      const float chain = tensor_core::chain(
          &product.x[row * product.depth], &product.weights[column * product.depth], product.depth);
      ASSERT_EQ(found[i], std::bit_cast<uint32_t>(chain)) << row << ", " << column;
    }
  }
}

// Each takes another kernel, or fills one only in part.
const KvShape kShapes[] = {{Dtype::kBF16, 2, 20},      {Dtype::kBF16, 1, 64},
                           {Dtype::kBF16, 1, 128},     {Dtype::kBF16, 1, 256},
                           {Dtype::kBF16, 1, 96},      {Dtype::kBF16, 1, 48, 38},
                           {Dtype::kBF16, 1, 576, 512}};

void expect_near_to_exact(const std::vector<Bf16>& found, const std::vector<double>& exact) {
  const double size = std::ranges::max(exact);
  for (size_t i = 0; i < exact.size(); ++i)
    ASSERT_NEAR(tensor_core::widen(found[i]), exact[i], 0.01 * size) << i;
}

// Sequence 1 is looked at where it has begun its third span. It shares the first with the others.
TEST_P(Kernels, AttentionHasTheSameBitsHoweverItsWorkIsCut) {
  constexpr int kPosition = 2 * kSpanKeys + 3;
  for (const KvShape& shape : kShapes) {
    SCOPED_TRACE(shape.head_dim);
    RandomAttention attention(bench_, shape, 3 * shape.heads, 3, 9);
    const std::vector<Bf16> whole = attention.run({{1, kPosition}}, 0)[0];
    expect_near_to_exact(whole, attention.exact(1, kPosition));

    EXPECT_EQ(attention.run({{1, kPosition}}, 100)[0], whole) << "split";
    EXPECT_EQ(attention.run({{0, 300}, {1, kPosition}, {2, 40, 2}}, 100)[1], whole) << "shared";
    // The chunk's first rows end a span sooner than its last, which reach another block.
    for (const int partials : {0, 200})
      EXPECT_EQ(attention.run({{1, kPosition - 6, 40}}, partials)[6], whole) << "in a chunk";
  }
}

// The row's window starts just after an edge of a block, a step of Hopper's or a span, so the rows
// before it in a chunk start one of those sooner.
TEST_P(Kernels, SoHasAttentionWithAWindowSinksAndACap) {
  constexpr int kPosition = 2 * kSpanKeys + 40;
  for (const KvShape& shape : std::span(kShapes).first(4)) {
    for (const int start : {kSpanKeys + 2, kSpanKeys + 130, kPosition - 7}) {
      SCOPED_TRACE(testing::Message() << shape.head_dim << " from " << start);
      RandomAttention attention(bench_, shape, 2 * shape.heads, 2, 17);
      attention.add_window(kPosition + 1 - start);
      const std::vector<Bf16> whole = attention.run({{1, kPosition}}, 0)[0];
      expect_near_to_exact(whole, attention.exact(1, kPosition));
      EXPECT_EQ(attention.run({{0, kPosition - 3}, {1, kPosition}}, 100)[1], whole) << "shared";
      for (const int partials : {0, 200})
        EXPECT_EQ(attention.run({{1, kPosition - 5, 7}}, partials)[5], whole) << "in a chunk";
      attention.poison_before(1, start);
      EXPECT_EQ(attention.run({{1, kPosition}}, 100)[0], whole) << "after blocks were freed";
    }
  }
}

TEST_P(Kernels, AttentionIgnoresWhatUnwrittenSlotsHold) {
  for (const KvShape& shape : kShapes) {
    RandomAttention attention(bench_, shape, 2 * shape.heads, 1, 0);
    const auto wanted = attention.run({{0, 38, 3}}, 0);
    attention.poison_after(0, 40);
    EXPECT_EQ(attention.run({{0, 38, 3}}, 0), wanted) << shape.head_dim;
  }
}

TEST_P(Kernels, RandomBatchesOfAttentionGiveEachRowItsOwnBits) {
  std::mt19937 random(5);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int round = 0; round < 9; ++round) {
    RandomAttention attention(bench_, kShapes[round % 3 / 2], 14, 4, 16);
    if (round >= 6) attention.add_window(kSpanKeys + below(20));
    std::vector<RandomAttention::Rows> batch;
    std::vector<RandomAttention::Rows> singly;
    for (int sequence = 0; sequence < 4; ++sequence) {
      batch.push_back(
          {sequence, (1 + below(2)) * kSpanKeys - 12 + below(24), 1 + below(2) * below(12)});
      for (int i = 0; i < batch.back().count; ++i)
        singly.push_back({sequence, batch.back().position + i});
    }
    EXPECT_TRUE(attention.run(batch, below(80)) == attention.run(singly, 0)) << round;
  }
}

}  // namespace
}  // namespace lockstep::gpu
