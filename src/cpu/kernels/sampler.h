#pragma once

#include <span>
#include <vector>

#include "cpu/kernels/kernel_set.h"
#include "lockstep/plugin/batch.h"

namespace lockstep::cpu {

/// Draws a token from one row of logits, in a few vector passes and without sorting the vocabulary.
/// It holds one thread's working memory.
class Sampler {
 public:
  Sampler(const KernelSet& kernels, size_t vocabulary);

  /// A row's logits, and what they have become in a host's processor (or the same again).
  struct Logits {
    const float* raw = nullptr;
    const float* processed = nullptr;
  };

  /// `logprobs` has row.logprobs_room() entries.
  SampleResult sample(Logits logits, const SampleRow& row, const Batch& batch,
                      TokenLogprob* logprobs);

 private:
  // softmax(logits * factor), as exp((logit - max) * factor) / total.
  struct Softmax {
    const float* logits = nullptr;
    float max = 0;
    float factor = 1;
    double total = 0;

    float logprob(size_t token, double log_total) const;
  };

  // Takes the values above the threshold, and of those equal to it the `ties` of lowest id.
  struct Cut {
    float threshold = 0;
    int64_t ties = 0;
    bool splits_ties = false;
  };

  enum class Measure { kCount, kMass };

  const float* apply_mask(const float* logits, std::span<const MaskWord> mask);
  const float* adjust(const float* logits, std::span<const LogitAdjustment> adjustments);
  float* writable(const float* logits);
  void weigh(Softmax& softmax);
  void truncate_and_weigh(Softmax& softmax, const SampleRow& row);
  Cut find_cut(const float* values, Measure measure, double target);
  void apply_cut(float* values, Cut cut, float replacement) const;
  TokenId draw(double place) const;
  void hide_impossible(Softmax& softmax);
  void report(const Softmax& softmax, std::span<const TokenId> listed, int top_count,
              SampleResult& result, TokenLogprob* logprobs);

  KernelSet kernels_;
  size_t vocabulary_;
  std::vector<float> adjusted_;
  std::vector<float> weights_;
  std::vector<float> run_totals_;  // Of each kRun weights.
  std::vector<float> candidates_;
};

}  // namespace lockstep::cpu
