#include "lockstep/tensor.h"

#include <gtest/gtest.h>

#include <cmath>

#include "lockstep/error.h"
#include "lockstep/plugin/box.h"
#include "tensor/half.h"

namespace lockstep {
namespace {

// Every finite value survives, and a value half-way between two goes to the even one.
template <typename Half>
void check_rounding(uint16_t infinity) {
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const auto low = static_cast<float>(std::bit_cast<Half>(bits));
    const auto high = static_cast<float>(std::bit_cast<Half>(static_cast<uint16_t>(bits + 1)));
    const float middle = low + (high - low) / 2;
    ASSERT_EQ(Half(-low).bits, bits | 0x8000);
    ASSERT_EQ(Half(middle).bits, bits + bits % 2);
    ASSERT_EQ(Half(std::nextafter(middle, high)).bits, bits + 1);
  }
  EXPECT_EQ(static_cast<float>(Half(INFINITY)), INFINITY);
  EXPECT_TRUE(std::isnan(static_cast<float>(Half(NAN))));
}

TEST(Half, RoundsToNearestEven) {
  check_rounding<Float16>(0x7C00);
  check_rounding<BFloat16>(0x7F80);
  EXPECT_EQ(Float16(1.5F).bits, 0x3E00);
  EXPECT_EQ(Float16(65520.0F).bits, 0x7C00);
}

TEST(Box, IntersectsAndSlices) {
  const Box common = intersect({{0, 1}, {2, 3}}, {{1, 0}, {5, 3}}).value();
  EXPECT_EQ(common, (Box{{1, 1}, {1, 2}}));
  EXPECT_FALSE(intersect({{0}, {2}}, {{2}, {2}}));

  int32_t values[2][4] = {};
  const TensorView whole = TensorView::contiguous(values, Dtype::kI32, {2, 4});
  EXPECT_EQ(slice(whole, common).data, &values[1][1]);
  EXPECT_TRUE(slice(whole, common).is_contiguous());
  EXPECT_FALSE(whole.narrow(1, 0, 2).is_contiguous());
  EXPECT_THROW(whole.narrow(1, 3, 2), InvalidArgument);
}

}  // namespace
}  // namespace lockstep
