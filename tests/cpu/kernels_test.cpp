#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>
#include <random>

#include "cpu/each_kernel_set.h"
#include "cpu/layout/coded_panel.h"
#include "lockstep/plugin/scalar_math.h"
#include "tensor/half.h"

namespace lockstep::cpu {
namespace {

class Kernels : public testing::TestWithParam<KernelSet> {};
FOR_EACH_KERNEL_SET(Kernels);

// No set's vectors divide it.
constexpr size_t kLength = 38;

std::vector<float> normal_values(size_t n, uint32_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(n);
  for (float& value : values) value = normal(random);
  return values;
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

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

TEST_P(Kernels, ElementwiseKernelsFollowTheirFormulasAndWriteNoFurther) {
  const KernelSet& set = GetParam();
  const std::vector<float> a = normal_values(kLength, 1);
  const std::vector<float> b = normal_values(kLength, 2);
  std::vector<float> out(kLength + 1, 3);
  const auto check = [&](const char* name, const auto& formula) {
    for (size_t i = 0; i < kLength; ++i) EXPECT_NEAR(out[i], formula(a[i], b[i]), 2e-6) << name;
    EXPECT_EQ(out.back(), 3) << name;
    std::ranges::fill(out, 3);
  };
  set.add(out.data(), a.data(), b.data(), kLength);
  check("add", [](double x, double y) { return x + y; });
  set.add_scaled(out.data(), a.data(), 0.75F, kLength);
  check("add_scaled", [](double x, double) { return 3 + x * 0.75; });
  set.add_products(out.data(), a.data(), b.data(), kLength);
  check("add_products", [](double x, double y) { return 3 + x * y; });
  set.scale(out.data(), 0.5F, kLength);
  check("scale", [](double, double) { return 1.5; });
  set.sigmoid(out.data(), a.data(), kLength);
  check("sigmoid", [](double x, double) { return logistic(x); });
  set.sigmoid_gate(out.data(), a.data(), b.data(), kLength);
  check("sigmoid_gate", [](double x, double y) { return logistic(x) * y; });
  set.soft_cap(out.data(), a.data(), 1.5F, 2, kLength);
  check("soft_cap", [](double x, double) { return 2 * std::tanh(x * 1.5 / 2); });
  set.gated_clamped(out.data(), a.data(), b.data(), 1.5F, 1, kLength);
  check("gated_clamped", [](double x, double y) {
    return std::min(x, 1.0) * logistic(1.5 * std::min(x, 1.0)) * (std::clamp(y, -1.0, 1.0) + 1);
  });

  const double mean = std::accumulate(a.begin(), a.end(), 0.0) / kLength;
  set.center(out.data(), a.data(), kLength);
  check("center", [&](double x, double) { return x - mean; });
  const double square = std::inner_product(a.begin(), a.end(), a.begin(), 0.0) / kLength;
  set.rms_norm(out.data(), a.data(), {.scale = b.data(), .epsilon = 0.5F, .offset = 1}, kLength);
  check("rms_norm", [&](double x, double y) { return x / std::sqrt(square + 0.5) * (y + 1); });
}

TEST_P(Kernels, RotateTurnsEachPair) {
  constexpr size_t kHalf = kLength / 2;
  const std::vector<float> x = normal_values(kLength, 1);
  const std::vector<float> angles = normal_values(kLength, 2);
  std::vector<float> out(kLength);
  GetParam().rotate(out.data(), x.data(), angles.data(), kLength);
  for (size_t i = 0; i < kHalf; ++i) {
    EXPECT_EQ(out[i], x[i] * angles[i] - x[kHalf + i] * angles[kHalf + i]);
    EXPECT_EQ(out[kHalf + i], x[kHalf + i] * angles[i] + x[i] * angles[kHalf + i]);
  }
}

TEST_P(Kernels, ADeltaStepFollowsTheRule) {
  constexpr size_t kKeys = 5;
  const std::vector<float> before = normal_values(kKeys * kPanelWidth, 1);
  const std::vector<float> values = normal_values(kPanelWidth, 2);
  const std::vector<float> key = normal_values(kKeys, 3);
  const std::vector<float> query = normal_values(kKeys, 4);
  std::vector<float> state = before;
  std::vector<float> out = values;
  GetParam().delta_step({state.data(), query.data(), key.data(), kKeys, 0.5F, 0.25F, out.data()});
  for (size_t i = 0; i < kPanelWidth; ++i) {
    double error = values[i];
    for (size_t k = 0; k < kKeys; ++k) error -= 0.5 * before[k * kPanelWidth + i] * key[k];
    double output = 0;
    for (size_t k = 0; k < kKeys; ++k) {
      const double next = 0.5 * before[k * kPanelWidth + i] + 0.25 * error * key[k];
      EXPECT_NEAR(state[k * kPanelWidth + i], next, 1e-5);
      output += next * query[k];
    }
    EXPECT_NEAR(out[i], output, 1e-5);
  }
}

TEST_P(Kernels, ScoresBecomeWeightsAndThenZeros) {
  const std::vector<float> scores = normal_values(size_t{2} * kPanelWidth, 1);
  const double max = *std::max_element(scores.begin(), scores.begin() + kLength);
  for (const Dtype dtype : {Dtype::kF32, Dtype::kBF16}) {
    float running_max = -1;
    float running_total = 2;
    Softmaxes rows{.count = 1, .visible = {kLength}, .max = &running_max, .total = &running_total};
    std::vector<float> weights = scores;
    GetParam().weigh_scores(rows, weights.data(), weights.size(), 0.5F, dtype);
    std::vector<BFloat16> narrow(weights.size());
    std::memcpy(static_cast<void*>(narrow.data()), weights.data(),
                narrow.size() * sizeof(BFloat16));
    double total = 2 * std::exp((-1 - max) / 2);
    for (size_t i = 0; i < scores.size(); ++i) {
      const double exact = i < kLength ? std::exp((scores[i] - max) / 2) : 0;
      total += exact;
      if (dtype == Dtype::kF32) {
        EXPECT_NEAR(weights[i], exact, exact * 1e-6);
      } else {
        EXPECT_NEAR(static_cast<float>(narrow[i]), exact, exact * 0x1p-8);
      }
    }
    EXPECT_EQ(rows.max[0], max);
    EXPECT_NEAR(rows.total[0], total, 1e-5);
  }
}

TEST_P(Kernels, SelectionsAgreeWithTheStandardAlgorithms) {
  const KernelSet& set = GetParam();
  const std::vector<float> x = normal_values(kLength, 1);
  for (const float pivot : x) {
    std::vector<float> above = x;
    std::erase_if(above, [&](float value) { return value <= pivot; });
    std::vector<float> kept(kLength + kVectorSlack);
    kept.resize(set.keep_side(kept.data(), x.data(), pivot, true, kLength));
    EXPECT_EQ(kept, above);

    const Tally tally = set.tally(x.data(), pivot, kLength);
    EXPECT_EQ(tally.above, std::ssize(above));
    EXPECT_EQ(tally.equal, 1);
    EXPECT_NEAR(tally.sum_above, std::accumulate(above.begin(), above.end(), 0.0), 1e-5);

    const auto first = std::ranges::find_if(x, [&](float value) { return value >= pivot; });
    EXPECT_EQ(set.find_at_least(x.data(), pivot, kLength), static_cast<size_t>(first - x.begin()));

    std::vector<float> replaced = x;
    set.replace_below(replaced.data(), pivot, 9, kLength);
    for (size_t i = 0; i < kLength; ++i) EXPECT_EQ(replaced[i], x[i] < pivot ? 9 : x[i]);
  }
}

TEST_P(Kernels, EveryCodeDecodesToItsValueTimesItsScale) {
  constexpr int64_t kLines = 4;
  alignas(kLineBytes) uint8_t codes[kLines * kLineBytes];
  alignas(kLineBytes) BFloat16 out[2 * sizeof codes];
  const auto decode = [&](auto kernel, const void* scales) {
    const auto* bytes = reinterpret_cast<const std::byte*>(codes);
    return kernel({bytes, kLines, static_cast<const std::byte*>(scales),
                   reinterpret_cast<std::byte*>(out), bytes});
  };
  const auto check = [&](Coding coding, const auto& value_of) {
    const int64_t depth = kLines * CodedLayout(coding, 0).line_depth();
    for (int64_t output = 0; output < kPanelWidth; ++output) {
      for (int64_t k = 0; k < depth; ++k) {
        const uint8_t code = codes[CodedLayout(coding, depth).code_offset(output, k)];
        ASSERT_EQ(static_cast<float>(out[panel_index<BFloat16>(output, k)]),
                  static_cast<float>(BFloat16(value_of(code, output, k))));
      }
    }
  };

  std::iota(std::begin(codes), std::end(codes), 0);
  uint8_t exponents[kPanelWidth];
  std::iota(std::begin(exponents), std::end(exponents), 110);
  ASSERT_TRUE(decode(GetParam().decode_mxfp4, exponents));
  check(Coding::kMxfp4, [&](uint8_t both, int64_t output, int64_t k) {
    return std::ldexp(E2m1::decode(k % 8 < 4 ? both & 15 : both >> 4), exponents[output] - 127);
  });

  // No weight has the codes of NaN.
  std::ranges::replace_if(codes, [](uint8_t code) { return (code & 0x7F) == 0x7F; }, 0);
  const float scale = 0.37F;
  ASSERT_TRUE(decode(GetParam().decode_fp8, &scale));
  check(Coding::kFp8, [&](uint8_t code, int64_t, int64_t) { return E4m3::decode(code) * scale; });
}

TEST(ScalarMath, AgreesWithLibm) {
  for (int i = 0; i < 3000; ++i) {
    const double x = std::pow(1.01, i - 1330);  // Up to 2^24.
    EXPECT_NEAR(natural_log(x), std::log(x), 1e-13);
    EXPECT_NEAR(cosine_sine(x).cosine, std::cos(x), 1e-12);
    EXPECT_NEAR(cosine_sine(x).sine, std::sin(x), 1e-12);
  }
}

}  // namespace
}  // namespace lockstep::cpu
