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

// Each takes another kernel.
const KvShape kShapes[] = {{Dtype::kBF16, 2, 20},     {Dtype::kBF16, 1, 64},
                           {Dtype::kBF16, 1, 128},    {Dtype::kBF16, 1, 256},
                           {Dtype::kBF16, 1, 48, 38}, {Dtype::kBF16, 1, 576, 512}};

// Sequence 1 is looked at where it has begun its third span. It shares the first with the others.
TEST_P(Kernels, AttentionHasTheSameBitsHoweverItsWorkIsCut) {
  constexpr int kPosition = 2 * kSpanKeys + 3;
  for (const KvShape& shape : kShapes) {
    SCOPED_TRACE(shape.head_dim);
    RandomAttention attention(bench_, shape, 3 * shape.heads, 3, 9);
    const std::vector<Bf16> whole = attention.run({{1, kPosition}}, 0)[0];
    const std::vector<double> exact = attention.exact(1, kPosition);
    const double size = std::ranges::max(exact);
    for (size_t i = 0; i < exact.size(); ++i)
      ASSERT_NEAR(tensor_core::widen(whole[i]), exact[i], 0.01 * size) << i;

    EXPECT_EQ(attention.run({{1, kPosition}}, 100)[0], whole) << "split";
    EXPECT_EQ(attention.run({{0, 300}, {1, kPosition}, {2, 40, 2}}, 100)[1], whole) << "shared";
    // The chunk's first rows end a span sooner than its last, which reach another block.
    for (const int partials : {0, 200})
      EXPECT_EQ(attention.run({{1, kPosition - 6, 40}}, partials)[6], whole) << "in a chunk";
  }
}

TEST_P(Kernels, RandomBatchesOfAttentionGiveEachRowItsOwnBits) {
  RandomAttention attention(bench_, kShapes[0], 14, 4, 16);
  std::mt19937 random(5);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int round = 0; round < 6; ++round) {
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
