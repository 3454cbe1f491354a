#include "cli/bench/workloads.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <random>

namespace lockstep::cli {
namespace {

// By bisection, since the standard library has no inverse of erf.
double normal_quantile(double probability) {
  double low = -10;
  double high = 10;
  for (int i = 0; i < 60; ++i) {
    const double middle = (low + high) / 2;
    (std::erfc(-middle / std::numbers::sqrt2) / 2 < probability ? low : high) = middle;
  }
  return low;
}

// Quantiles and not draws, so that the median and the longest are the stated ones.
std::vector<int> log_normal_lengths(int count, double median, double longest) {
  const auto deviation = [count](int i) { return normal_quantile((i + 0.5) / count); };
  const double sigma = std::log(longest / median) / deviation(count - 1);
  std::vector<int> lengths(count);
  for (int i = 0; i < count; ++i)
    lengths[i] = std::max<int>(1, std::lround(median * std::exp(sigma * deviation(i))));
  // std::shuffle would give another order with another standard library.
  std::mt19937 random;
  for (int i = count - 1; i > 0; --i) std::swap(lengths[i], lengths[random() % (i + 1)]);
  return lengths;
}

}  // namespace

std::vector<int> Workload::lengths() const {
  if (median_tokens > 0) return log_normal_lengths(streams(), median_tokens, new_tokens);
  return std::vector<int>(streams(), new_tokens);
}

int64_t Workload::counted_tokens() const {
  if (measure == Measure::kPromptTokens) return system_tokens + turns * prompts * prompt_tokens;
  const std::vector<int> each = lengths();
  const int from_prefill = measure == Measure::kDecoding ? streams() : 0;
  return turns * (std::reduce(each.begin(), each.end()) - from_prefill);
}

Workload Workload::scaled(double share) const {
  Workload work = *this;
  // Two tokens leave a step to decode.
  for (int* tokens :
       {&work.prompt_tokens, &work.new_tokens, &work.median_tokens, &work.system_tokens})
    *tokens = std::max<int>(std::min(*tokens, 2), std::lround(*tokens * share));
  return work;
}

Json Workload::to_json() const {
  return Json::Object{{"prompts", prompts},
                      {"prompt_tokens", prompt_tokens},
                      {"samples", samples},
                      {"new_tokens", new_tokens},
                      {"system_tokens", system_tokens},
                      {"turns", turns},
                      {"lengths", lengths()},
                      {"counted_tokens", counted_tokens()},
                      {"times_only_decoding", measure == Measure::kDecoding}};
}

}  // namespace lockstep::cli
