#include "cpu/kernels/sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>

#include "base/range.h"
#include "lockstep/plugin/scalar_math.h"

namespace lockstep::cpu {
namespace {

// Weights are summed in runs: a draw then scans one run only, and the total keeps its precision.
constexpr size_t kRun = 512;

float pick_pivot(const float* values, size_t n) {
  std::array<float, 9> samples{};
  for (size_t i = 0; i < samples.size(); ++i) samples[i] = values[i * n / samples.size()];
  const auto median = samples.begin() + samples.size() / 2;
  std::ranges::nth_element(samples, median);
  return *median;
}

}  // namespace

Sampler::Sampler(const KernelSet& kernels, size_t vocabulary)
    : kernels_(kernels),
      vocabulary_(vocabulary),
      adjusted_(vocabulary),
      weights_(vocabulary),
      run_totals_(ceil_div(vocabulary, kRun)),
      candidates_(vocabulary + kVectorSlack) {}

SampleResult Sampler::sample(Logits logits, const SampleRow& row, const Batch& batch,
                             TokenLogprob* logprobs) {
  const auto adjustments = batch.adjustments.subspan(row.first_adjustment, row.adjustments);
  const auto mask = batch.masks.subspan(row.first_mask_word, row.mask_words);
  const auto listed = batch.listed_tokens.subspan(row.first_listed_token, row.listed_tokens);
  Softmax raw{logits.raw, kernels_.max(logits.raw, vocabulary_)};
  Softmax processed{adjust(apply_mask(logits.processed, mask), adjustments), raw.max,
                    inverse_temperature(row.temperature)};
  if (processed.logits != raw.logits) processed.max = kernels_.max(processed.logits, vocabulary_);
  if (!std::isfinite(raw.max) || !std::isfinite(processed.max)) return {};

  SampleResult result{.token = row.scored};
  const bool is_drawn = row.scored == kNoToken && row.temperature > 0;
  if (is_drawn) {
    truncate_and_weigh(processed, row);
    result.token = draw(row.uniform * processed.total);
  } else if (row.scored == kNoToken) {
    result.token = kernels_.find_at_least(processed.logits, processed.max, vocabulary_);
  }
  if (row.wants_drawn_logprob) {
    if (!is_drawn) weigh(processed);
    result.drawn_logprob = processed.logprob(result.token, natural_log(processed.total));
  }
  if (!row.wants_logprobs) return result;

  if (row.logprobs_mode == LogprobsMode::kProcessed) {
    if (!is_drawn) weigh(processed);
    if (is_drawn && row.logprobs_room() > 0) hide_impossible(processed);
    report(processed, listed, row.top_logprobs, result, logprobs);
  } else {
    if (row.logprobs_mode == LogprobsMode::kTemperature) raw.factor = processed.factor;
    weigh(raw);
    report(raw, listed, row.top_logprobs, result, logprobs);
  }
  return result;
}

float Sampler::Softmax::logprob(size_t token, double log_total) const {
  if (logits[token] == -INFINITY) return -INFINITY;
  const double scaled = (double{logits[token]} - max) * factor;
  return static_cast<float>(std::max<double>(scaled - log_total, -FLT_MAX));
}

// A grammar allows few tokens or nearly all, so this visits only the rarer bits of each word.
const float* Sampler::apply_mask(const float* logits, std::span<const MaskWord> mask) {
  if (mask.empty()) return logits;
  for (size_t start = 0; start < vocabulary_; start += kMaskWordBits) {
    const size_t n = std::min<size_t>(kMaskWordBits, vocabulary_ - start);
    const MaskWord word = mask[start / kMaskWordBits];
    const bool allows_most = std::popcount(word) > kMaskWordBits / 2;
    float* masked = &adjusted_[start];
    allows_most ? std::copy_n(logits + start, n, masked) : std::fill_n(masked, n, -INFINITY);
    for (MaskWord rare = allows_most ? ~word : word; rare != 0; rare &= rare - 1) {
      const size_t bit = std::countr_zero(rare);
      if (bit < n) masked[bit] = allows_most ? -INFINITY : logits[start + bit];
    }
  }
  return adjusted_.data();
}

const float* Sampler::adjust(const float* logits, std::span<const LogitAdjustment> adjustments) {
  if (adjustments.empty()) return logits;
  float* adjusted = writable(logits);
  for (const LogitAdjustment& adjustment : adjustments) adjustment.apply(adjusted);
  return adjusted;
}

float* Sampler::writable(const float* logits) {
  if (logits != adjusted_.data()) std::copy_n(logits, vocabulary_, adjusted_.data());
  return adjusted_.data();
}

void Sampler::weigh(Softmax& softmax) {
  softmax.total = 0;
  for (size_t start = 0; start < vocabulary_; start += kRun) {
    const size_t n = std::min(kRun, vocabulary_ - start);
    const float* logits = softmax.logits + start;
    run_totals_[start / kRun] =
        kernels_.exp_sum(&weights_[start], logits, softmax.max, softmax.factor, n);
    softmax.total += run_totals_[start / kRun];
  }
}

void Sampler::truncate_and_weigh(Softmax& softmax, const SampleRow& row) {
  const auto drop_weights = [&](Cut cut) {
    apply_cut(weights_.data(), cut, 0);
    softmax.total = 0;
    for (size_t start = 0; start < vocabulary_; start += kRun) {
      run_totals_[start / kRun] =
          kernels_.sum(&weights_[start], std::min(kRun, vocabulary_ - start));
      softmax.total += run_totals_[start / kRun];
    }
  };

  // top_k and min_p commute. top_k goes first, on the logits, since unequal logits can round to
  // equal weights.
  if (row.top_k > 0 && static_cast<size_t>(row.top_k) < vocabulary_) {
    float* logits = writable(softmax.logits);
    apply_cut(logits, find_cut(logits, Measure::kCount, row.top_k), -INFINITY);
    softmax.logits = logits;
  }
  weigh(softmax);
  if (row.min_p > 0) drop_weights({.threshold = row.min_p});  // The largest weight is 1.
  if (row.top_p < 1)
    drop_weights(find_cut(weights_.data(), Measure::kMass, row.top_p * softmax.total));
}

// Quickselect for the fewest largest values whose count or mass reaches the target.
Sampler::Cut Sampler::find_cut(const float* values, Measure measure, double target) {
  size_t n = vocabulary_;
  while (true) {
    const float pivot = pick_pivot(values, n);
    const Tally tally = kernels_.tally(values, pivot, n);
    const double above = measure == Measure::kMass ? tally.sum_above : tally.above;
    const double each_tie = measure == Measure::kMass ? pivot : 1;
    const bool lies_above = tally.above > 0 && above >= target;
    if (!lies_above) {
      const double missing = target - above;
      target = missing - each_tie * tally.equal;
      if (target <= 0 || tally.above + tally.equal == static_cast<int64_t>(n)) {
        const double needed =
            target < 0 && each_tie > 0 ? std::ceil(missing / each_tie) : tally.equal;
        const auto ties = static_cast<int64_t>(std::clamp<double>(needed, 1, tally.equal));
        return {pivot, ties, ties < tally.equal};
      }
    }
    n = kernels_.keep_side(candidates_.data(), values, pivot, lies_above, n);
    values = candidates_.data();
  }
}

void Sampler::apply_cut(float* values, Cut cut, float replacement) const {
  kernels_.replace_below(values, cut.threshold, replacement, vocabulary_);
  if (!cut.splits_ties || cut.threshold == replacement) return;
  for (size_t token = 0; token < vocabulary_; ++token) {
    if (values[token] == cut.threshold && cut.ties-- <= 0) values[token] = replacement;
  }
}

TokenId Sampler::draw(double place) const {
  // The entry that `place` falls in, leaving `place` counted from its start. Rounding can put
  // `place` past the end, which means the last entry that has any weight.
  const auto locate = [&place](std::span<const float> weights) {
    size_t found = 0;
    double before = 0;
    double sum = 0;
    for (size_t i = 0; i < weights.size() && sum <= place; ++i) {
      if (weights[i] == 0) continue;
      found = i;
      before = sum;
      sum += weights[i];
    }
    place -= before;
    return found;
  };
  const size_t start = locate(run_totals_) * kRun;
  const size_t n = std::min(kRun, vocabulary_ - start);
  return static_cast<TokenId>(start + locate(std::span(weights_).subspan(start, n)));
}

void Sampler::hide_impossible(Softmax& softmax) {
  float* logits = writable(softmax.logits);
  for (size_t token = 0; token < vocabulary_; ++token) {
    logits[token] = weights_[token] == 0 ? -INFINITY : logits[token];
  }
  softmax.logits = logits;
}

void Sampler::report(const Softmax& softmax, std::span<const TokenId> listed, int top_count,
                     SampleResult& result, TokenLogprob* logprobs) {
  const float* logits = softmax.logits;
  const double log_total = natural_log(softmax.total);
  const auto logprob = [&](size_t token) { return softmax.logprob(token, log_total); };
  result.logprob = logprob(result.token);
  result.rank = 1 + kernels_.tally(logits, logits[result.token], vocabulary_).above;
  for (const TokenId token : listed) *logprobs++ = {token, logprob(token)};
  if (top_count == 0) return;

  TokenLogprob* const top = logprobs;
  Cut cut = find_cut(logits, Measure::kCount, top_count);
  const float lowest = std::max(cut.threshold, -FLT_MAX);
  for (size_t token = 0;; ++token) {
    token += kernels_.find_at_least(logits + token, lowest, vocabulary_ - token);
    if (token == vocabulary_) break;
    if (logits[token] == cut.threshold && cut.ties-- <= 0) continue;
    top[result.top_logprobs++] = {static_cast<TokenId>(token), logprob(token)};
  }
  std::sort(top, top + result.top_logprobs, [&](TokenLogprob a, TokenLogprob b) {
    return std::pair(-logits[a.token], a.token) < std::pair(-logits[b.token], b.token);
  });
}

}  // namespace lockstep::cpu
