#pragma once

#include <memory>
#include <span>
#include <vector>

#include "lockstep/model_ops.h"
#include "platform/region.h"

namespace lockstep::engine {

/// Has the platform's sampler report the log-probabilities of given tokens, from a caller's logits.
class Scorer {
 public:
  Scorer(Platform& platform, int64_t vocabulary);

  std::vector<float> score(const TensorView& logits, std::span<const TokenId> tokens,
                           const ModelOps::Distribution& distribution);

 private:
  void score_rows(const TensorView& logits, std::span<const TokenId> tokens, SampleRow row,
                  std::vector<float>& logprobs);

  Platform& platform_;
  int64_t vocabulary_;
  int max_rows_;
  Region logits_;
  Region results_;
  Region logprobs_;
  std::unique_ptr<Executable> executable_;
};

}  // namespace lockstep::engine
