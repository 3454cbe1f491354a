// What makes the kernels fast, as far as counting shows it.

#include "cuda/emulator/driver.h"
#include "cuda/workloads.h"
#include "kernels/kernel.h"

namespace lockstep::gpu {
namespace {

class Cost : public testing::Test {
 protected:
  emulator::Counts counts() {
    bench_.stream()->synchronize();
    return static_cast<emulator::EmulatedDriver&>(bench_.driver()).counts();
  }

  Bench bench_{open_tested_device("forwards")};
};

// Rows that are 128 bytes apart.
struct ConflictingKernel : Kernel<kLanes> {
  static void run(const int& /*argument*/) {
    uint32_t out[4];
    load_matrices(out, &shared_memory<Vector<Bf16>[kLanes][8]>()[lane_index()][0]);
  }
};

TEST_F(Cost, TheEmulatorCountsBankConflicts) {
  launch<ConflictingKernel>(bench_.driver(), 1, 0, 128 * kLanes);
  EXPECT_EQ(counts().bank_conflicts, 4 * 7);
}

TEST_F(Cost, NoMatrixLoadHasABankConflict) {
  bench_ = Bench(open_tested_device("ampere"));  // Hopper's own kernels load none.
  for (int tile = 0; tile < kTileCount; ++tile) RandomProduct(128, 128, 256, 2).run(bench_, tile);
  const uint64_t of_products = counts().matrix_loads;
  for (const int dim : {32, 48, 96, 256})
    RandomAttention(bench_, {Dtype::kBF16, 1, dim}, 8, 1, 0).run({{0, 30, 8}}, 0);
  for (const int latent : {48, 512})
    RandomAttention(bench_, {Dtype::kBF16, 1, latent + 16, latent}, 8, 1, 0).run({{0, 30, 2}}, 0);
  EXPECT_GT(of_products, 0);
  EXPECT_GT(counts().matrix_loads, of_products);
  EXPECT_EQ(counts().bank_conflicts, 0);
}

TEST_F(Cost, OneStreamReadsEachWeightOnceAndWastesNoStep) {
  constexpr int kColumns = 64;
  constexpr int kDepth = 512;
  RandomProduct(1, kColumns, kDepth, 2).run(bench_, 0);
  EXPECT_EQ(counts().mmas, kColumns / 16 * kDepth / 16);
  EXPECT_EQ(counts().copied_bytes, sizeof(Bf16) * (kColumns + kColumns / 16) * kDepth);
}

TEST_F(Cost, SamplesOfOnePromptReadItsKeysOnce) {
  constexpr int kSamples = 8;
  constexpr int kPrompt = 2 * kSpanKeys;
  constexpr int kDim = 64;
  RandomAttention attention(bench_, {Dtype::kBF16, 1, kDim}, 7, kSamples, kPrompt / kBlockTokens);
  std::vector<RandomAttention::Rows> samples(kSamples);
  for (int i = 0; i < kSamples; ++i) samples[i] = {i, kPrompt};
  attention.run(samples, 100);
  const size_t keys_and_values = 2 * (kPrompt + kSamples * kBlockTokens);  // In whole blocks.
  const size_t queries = 3 * 7 * kSamples;
  EXPECT_EQ(counts().copied_bytes, sizeof(Bf16) * kDim * (keys_and_values + queries));
}

TEST_F(Cost, AWindowReadsOnlyItsOwnBlocks) {
  constexpr int kDim = 64;
  constexpr int kWindow = 128;
  RandomAttention attention(bench_, {Dtype::kBF16, 1, kDim}, 8, 1, 0);
  attention.add_window(kWindow);
  attention.run({{0, 600}}, 100);
  EXPECT_EQ(counts().copied_bytes, sizeof(Bf16) * kDim * (2 * (kWindow + kBlockTokens) + 8));
}

TEST(AttentionPlan, AWindowBoundsTheWorkAtAnyPosition) {
  constexpr int kWindow = 1024;
  const AttentionGeometry geometry{2, 64, 4, 132, 1000, true, kWindow};
  const std::vector<TokenId> tokens(4097);
  const std::vector<int32_t> blocks(4096);
  const Chunk chunks[] = {{0, 1, 130'000}, {1, 4096, 100'000}};
  const AttentionPlan plan(geometry, {.tokens = tokens, .chunks = chunks, .block_table = blocks});
  EXPECT_EQ(plan.items.size(), 4096 / 32 + kWindow / kSpanKeys + 1);
  for (const AttentionItem& item : plan.items)
    EXPECT_LE(item.end_key - item.first_key, kWindow + 2 * kBlockTokens);
}

TEST(AttentionPlan, OneLongSequenceFillsTheCard) {
  const AttentionGeometry geometry{4, 64, 8, 264, 1000};
  const std::vector<TokenId> token(1);
  const std::vector<int32_t> blocks(1024);
  const Chunk chunk{.rows = 1, .position = 1024 * kBlockTokens - 1};
  const AttentionPlan plan(geometry,
                           {.tokens = token, .chunks = {&chunk, 1}, .block_table = blocks});
  EXPECT_GE(std::ssize(plan.items) * geometry.kv_heads, geometry.blocks);
  for (const AttentionItem& item : plan.items) EXPECT_EQ(item.end_key - item.first_key, kSpanKeys);
}

}  // namespace
}  // namespace lockstep::gpu
