#include "cpu/kernels/expert_router.h"

#include <algorithm>
#include <cmath>

namespace lockstep::cpu {
namespace {

constexpr float kTaken = -INFINITY;

// Returns the first of the best, and takes it out of the running.
size_t take_best(float* merits, size_t n) {
  const size_t best = std::max_element(merits, merits + n) - merits;
  merits[best] = kTaken;
  return best;
}

}  // namespace

void ExpertRouter::route(const float* logits, float* out, float* scratch) const {
  float* const scores = scratch;
  float* const merits = scores + experts_;
  score(logits, scores);
  std::copy_n(scores, experts_, merits);
  if (bias_ != nullptr) kernels_.add(merits, merits, bias_, experts_);
  if (route_.kept_groups < route_.groups) drop_groups(merits, merits + experts_);

  float* const weights = out + route_.top_k;
  float total = 1e-20F;  // As in transformers, where it keeps a sum of zeros from dividing.
  for (int i = 0; i < route_.top_k; ++i) {
    const size_t expert = take_best(merits, experts_);
    out[i] = static_cast<float>(expert);
    weights[i] = scores[expert];
    total += weights[i];
  }
  kernels_.scale(weights, route_.normalises ? route_.scale / total : route_.scale, route_.top_k);
}

void ExpertRouter::score(const float* logits, float* scores) const {
  if (route_.score == op::Route::Score::kSigmoid) return kernels_.sigmoid(scores, logits, experts_);
  const float total = kernels_.exp_sum(scores, logits, kernels_.max(logits, experts_), 1, experts_);
  kernels_.scale(scores, 1 / total, experts_);
}

void ExpertRouter::drop_groups(float* merits, float* scratch) const {
  const size_t size = experts_ / route_.groups;
  float* const group_merits = scratch;
  float* const members = scratch + route_.groups;
  for (int group = 0; group < route_.groups; ++group) {
    const float* first = merits + group * size;
    std::copy_n(first, size, members);
    group_merits[group] = 0;
    for (int i = 0; i < route_.group_top; ++i)
      group_merits[group] += first[take_best(members, size)];
  }
  for (int i = 0; i < route_.kept_groups; ++i) take_best(group_merits, route_.groups);
  for (int group = 0; group < route_.groups; ++group) {
    if (group_merits[group] != kTaken) std::fill_n(merits + group * size, size, kTaken);
  }
}

}  // namespace lockstep::cpu
