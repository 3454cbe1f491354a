#include "cpu/kernels/sampler.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace lockstep::cpu {
namespace {

// The distribution that the row describes, by sorting, in double.
struct Reference {
  Reference(const std::vector<float>& logits, const SampleRow& row)
      : order(logits.size()), probabilities(logits.size()) {
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int token) { return logits[token]; });
    const auto weight = [&](int token) {
      return std::exp((double{logits[token]} - logits[order[0]]) / row.temperature);
    };
    std::erase_if(order, [&, best = weight(order[0])](int token) {
      return weight(token) < row.min_p * best;
    });
    if (row.top_k > 0 && row.top_k < std::ssize(order)) order.resize(row.top_k);

    double total = 0;
    for (const int token : order) total += weight(token);
    double kept = 0;
    size_t count = 0;
    while (count < order.size() && (row.top_p == 1 || kept < row.top_p * total)) {
      kept += weight(order[count++]);
      is_on_edge = is_on_edge || (row.top_p < 1 && std::abs(kept / total - row.top_p) < 1e-6);
    }
    order.resize(count);
    for (const int token : order) probabilities[token] = weight(token) / kept;
  }

  std::vector<int> order;  // The possible tokens, best first.
  std::vector<double> probabilities;
  bool is_on_edge = false;  // Rounding may decide which tokens are possible.
};

RC_GTEST_PROP(Sampler, AgreesWithSorting, (uint32_t seed)) {
  std::mt19937 random(seed);
  const auto one_of = [&](auto... choices) {
    return std::array{choices...}[random() % sizeof...(choices)];
  };
  std::vector<float> logits(1 + random() % one_of(40, 3000));
  const float step = one_of(1.0F, 0x1p-8F);  // Whole numbers give many ties.
  std::normal_distribution<float> normal(0, one_of(0.3F, 3.0F));
  for (float& logit : logits) logit = std::round(normal(random) / step) * step;
  SampleRow row{.temperature = one_of(0.6F, 1.0F, 3.0F),
                .min_p = one_of(0.0F, 0.0F, 0.0731F),
                .top_p = one_of(1.0F, 0.9513F, 0.4171F, 1e-9F),
                .top_k = one_of(0, 0, 1, 7, 100),
                .wants_logprobs = true,
                .logprobs_mode = LogprobsMode::kProcessed,
                .top_logprobs = one_of(1, static_cast<int>(logits.size()))};
  const Reference expected(logits, row);
  RC_PRE(!expected.is_on_edge);

  for (const KernelSet& kernels : available_kernel_sets()) {
    Sampler sampler(kernels, logits.size());
    for (const double uniform : {0.0, std::generate_canonical<double, 53>(random), 1 - 0x1p-53}) {
      row.uniform = uniform;
      std::vector<TokenLogprob> top(row.top_logprobs);
      const SampleResult result =
          sampler.sample({logits.data(), logits.data()}, row, {}, top.data());
      const auto& p = expected.probabilities;
      const double before = std::reduce(p.begin(), p.begin() + result.token);
      RC_ASSERT(before - 1e-5 <= uniform && uniform <= before + p[result.token] + 1e-5);
      RC_ASSERT(std::abs(result.logprob - std::log(p[result.token])) < 1e-5);
      RC_ASSERT(result.rank == 1 + std::ranges::count_if(
                                       logits, [&](float x) { return x > logits[result.token]; }));
      RC_ASSERT(result.top_logprobs == std::min<int>(row.top_logprobs, expected.order.size()));
      for (int i = 0; i < result.top_logprobs; ++i) RC_ASSERT(top[i].token == expected.order[i]);
    }
  }
}

RC_GTEST_PROP(Sampler, TakesAMaskAsInfiniteBiases, (uint32_t seed)) {
  std::mt19937 random(seed);
  std::vector<float> logits(1 + random() % 200);
  std::vector<MaskWord> mask((logits.size() + kMaskWordBits - 1) / kMaskWordBits, ~MaskWord{0});
  std::vector<LogitAdjustment> bans;
  const unsigned percent = random() % 101;
  for (TokenId token = 0; token < std::ssize(logits); ++token) {
    logits[token] = std::normal_distribution<float>()(random);
    if (random() % 100 >= percent) continue;
    mask[token / kMaskWordBits] ^= MaskWord{1} << token % kMaskWordBits;
    bans.push_back({token, -INFINITY});
  }
  SampleRow masked{.temperature = random() % 4 == 0 ? 0 : 0.7F,
                   .top_p = 0.9F,
                   .uniform = std::generate_canonical<double, 53>(random),
                   .wants_logprobs = true};
  SampleRow biased = masked;
  masked.mask_words = static_cast<int32_t>(mask.size());
  masked.wants_drawn_logprob = true;
  biased.adjustments = static_cast<int32_t>(bans.size());
  const auto sample = [&](const SampleRow& row) {
    return Sampler(available_kernel_sets().back(), logits.size())
        .sample({logits.data(), logits.data()}, row, {.adjustments = bans, .masks = mask}, nullptr);
  };
  RC_ASSERT(sample(masked).token == sample(biased).token);
  RC_ASSERT(sample(masked).logprob == sample(biased).logprob);
  biased.logprobs_mode = LogprobsMode::kProcessed;
  RC_ASSERT(sample(masked).drawn_logprob == sample(biased).logprob);
}

TokenId draw(std::vector<float> logits, SampleRow row,
             std::vector<LogitAdjustment> adjustments = {}) {
  row.adjustments = static_cast<int32_t>(adjustments.size());
  return Sampler(available_kernel_sets().back(), logits.size())
      .sample({logits.data(), logits.data()}, row, {.adjustments = adjustments}, nullptr)
      .token;
}

TEST(Sampler, SurvivesExtremeTemperatures) {
  EXPECT_EQ(draw({1, 3, 3, 2}, {.temperature = 0}), 1);
  EXPECT_EQ(draw({1, 3, 2}, {.temperature = 1.2e-38F, .uniform = 0.999}), 1);
  EXPECT_EQ(draw({1, 3, 2}, {.temperature = 3e38F, .top_k = 1, .uniform = 0.999}), 1);
  EXPECT_EQ(draw({1, 3, 2}, {.temperature = 3e38F, .uniform = 0.999}), 2);
}

TEST(Sampler, DrawsNothingFromBrokenOrFullyMaskedLogits) {
  EXPECT_EQ(draw({1, NAN, 2}, {}), kNoToken);
  EXPECT_EQ(draw({1, INFINITY}, {.temperature = 1}), kNoToken);
  EXPECT_EQ(draw({1, 2}, {}, {{0, -INFINITY}, {1, -INFINITY}}), kNoToken);
  EXPECT_EQ(draw({1, 2}, {}, {{1, -INFINITY}}), 0);
}

}  // namespace
}  // namespace lockstep::cpu
