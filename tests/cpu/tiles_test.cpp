#include <gtest/gtest.h>

#include "cpu/each_kernel_set.h"
#include "cpu/tile_operands.h"

namespace lockstep::cpu {
namespace {

class Tiles : public testing::TestWithParam<KernelSet> {};
FOR_EACH_KERNEL_SET(Tiles);

// Both sides of AMX's 16 lines, and of the 64 that the widening kernels take at a time.
std::vector<int64_t> line_counts(Dtype dtype) {
  if (dtype == Dtype::kI8) return {16, 48};
  return {1, 15, 16, 17, 32, 67};
}

TEST_P(Tiles, ASumIsRightAndHasTheSameBitsAmongAnyRows) {
  for (const Dtype dtype : {Dtype::kF32, Dtype::kBF16, Dtype::kI8}) {
    const int most = GetParam().tiles(dtype).max_rows;
    for (const int64_t lines : line_counts(dtype)) {
      SCOPED_TRACE(fmt::format("{} lines of elements of {} bytes", lines, size_of(dtype)));
      const TileOperands operands(GetParam(), dtype, most, lines);
      const std::vector<float> all = operands.multiply({0, most});
      for (int i = 0; i < most * kPanelWidth; ++i)
        ASSERT_LT(operands.error(all[i], i / kPanelWidth, i % kPanelWidth), 0x1p-21) << i;
      for (int first = 1; first < most; ++first)
        ASSERT_EQ(operands.multiply({first, most}),
                  std::vector(all.begin() + first * kPanelWidth, all.end()))
            << first;
    }
  }
}

// Coded matrices are cut at each cell, and attention's values at each block.
TEST_P(Tiles, ADepthMayBeCutAfterAnySixteenLines) {
  for (const Dtype dtype : {Dtype::kF32, Dtype::kBF16}) {
    for (const int rows : {1, GetParam().tiles(dtype).max_rows}) {
      const TileOperands operands(GetParam(), dtype, rows, 83);
      const std::vector<float> whole = operands.multiply({0, rows});
      for (const int64_t cut : {16, 64, 80})
        EXPECT_EQ(operands.multiply({0, rows}, cut), whole) << cut;
    }
  }
}

}  // namespace
}  // namespace lockstep::cpu
