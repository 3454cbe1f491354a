#include <gtest/gtest.h>

#include <cmath>
#include <numbers>
#include <random>

#include "cpu/kernels/kernel_set.h"
#include "cpu/runtime/thread_team.h"
#include "lockstep/plugin/scalar_math.h"
#include "tensor/half.h"

namespace lockstep::cpu {
namespace {

class Kernels : public testing::TestWithParam<KernelSet> {};

INSTANTIATE_TEST_SUITE_P(, Kernels, testing::ValuesIn(available_kernel_sets()),
                         [](const auto& set) { return std::string(set.param.name); });

TEST_P(Kernels, ExpIsWithinTwoUlp) {
  std::vector<float> x = {0, -INFINITY, -81};
  for (int i = 1; i < 80000; ++i) x.push_back(static_cast<float>(i) / -1000);
  std::vector<float> e(x.size());
  GetParam().exp_sum(e.data(), x.data(), 0, 1, x.size());
  EXPECT_EQ(std::vector(e.begin(), e.begin() + 3), (std::vector<float>{1, 0, 0}));
  for (size_t i = 3; i < x.size(); ++i)
    ASSERT_NEAR(e[i] / std::exp(double{x[i]}), 1, 0x1p-22) << x[i];
}

TEST_P(Kernels, RoundsToBfloat16AsTheScalarCodeDoesAndWritesNoFurther) {
  std::mt19937 random(1);
  for (size_t n = 0; n < 40; ++n) {
    std::vector<float> x(n);
    // Half of them lie exactly between two bfloat16 values.
    for (float& value : x)
      value = std::bit_cast<float>(uint32_t(random() & (random() % 2 ? 0xBFFF8000 : 0xBFFFFFFF)));
    std::vector<uint16_t> out(n + 1, 7);
    GetParam().store(out.data(), Dtype::kBF16, x.data(), n);
    for (size_t i = 0; i < n; ++i) ASSERT_EQ(out[i], BFloat16(x[i]).bits);
    ASSERT_EQ(out[n], 7);
  }
}

TEST_P(Kernels, AnActivationDoesNotDependOnItsLane) {
  std::vector<float> gate = {-200, 200, -0.0F};
  for (int i = -20; i < 20; ++i) gate.push_back(static_cast<float>(i) * 0.37F);
  std::vector<float> together(gate.size());
  GetParam().gated_silu(together.data(), gate.data(), gate.data(), gate.size());
  for (size_t i = 0; i < gate.size(); ++i) {
    float alone = 0;
    GetParam().gated_silu(&alone, &gate[i], &gate[i], 1);
    const double g = gate[i];
    EXPECT_EQ(alone, together[i]);
    EXPECT_NEAR(alone, g * g / (1 + std::exp(-g)), 1e-6 * std::abs(alone) + 1e-30);
  }
}

TEST_P(Kernels, GeluIsTheTanhForm) {
  std::vector<float> x = {-1e20F, 1e20F};
  for (int i = -100; i < 100; ++i) x.push_back(static_cast<float>(i) * 0.07F);
  std::vector<float> y(x.size());
  GetParam().gelu(y.data(), x.data(), x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    const double v = x[i];
    const double inner = std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v);
    EXPECT_NEAR(y[i], v / 2 * (1 + std::tanh(inner)), 3e-7 * std::abs(v)) << v;
  }
}

TEST_P(Kernels, MaxFindsANanAnywhere) {
  for (size_t place = 0; place < 37; ++place) {
    std::vector<float> x(37, -5);
    x[place] = -2;
    EXPECT_EQ(GetParam().max(x.data(), x.size()), -2);
    x[place] = NAN;
    EXPECT_TRUE(std::isnan(GetParam().max(x.data(), x.size())));
  }
}

TEST(ScalarMath, AgreesWithLibm) {
  for (int i = 0; i < 3000; ++i) {
    const double x = std::pow(1.01, i - 1330);  // Up to 2^24.
    EXPECT_NEAR(natural_log(x), std::log(x), 1e-13);
    EXPECT_NEAR(cosine_sine(x).cosine, std::cos(x), 1e-12);
    EXPECT_NEAR(cosine_sine(x).sine, std::sin(x), 1e-12);
  }
}

TEST(ThreadTeam, RunsEachTaskOnceAndPhasesInOrder) {
  for (const int size : {1, 2, 7}) {
    ThreadTeam team(size);
    for (int tasks = 0; tasks < 30; ++tasks) {
      std::vector<int> even(tasks, 0);
      std::vector<int> odd(tasks, 0);
      team.run([&](ThreadTeam::Member& member) {
        for (int round = 0; round < 5; ++round) {
          member.for_each(tasks, [&](int64_t i) { odd[i] += even[tasks - 1 - i] + 1; });
          member.barrier();
          member.for_each(tasks, [&](int64_t i) { even[i] = odd[tasks - 1 - i]; });
          member.barrier();
        }
      });
      EXPECT_EQ(even, std::vector<int>(tasks, 31));
    }
  }
}

}  // namespace
}  // namespace lockstep::cpu
