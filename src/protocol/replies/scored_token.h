#pragma once

#include <span>
#include <vector>

#include "lockstep/request.h"

namespace lockstep::protocol {

struct ScoredToken {
  TokenId token = 0;
  const PositionLogprobs* logprobs = nullptr;
};

/// Nothing predicts the first token, and a request that was aborted may not have scored the last.
inline std::vector<ScoredToken> scored_prompt(std::span<const TokenId> tokens,
                                              std::span<const PositionLogprobs> logprobs) {
  std::vector<ScoredToken> scored;
  scored.reserve(tokens.size());
  for (size_t i = 0; i < tokens.size(); ++i) {
    scored.push_back({tokens[i], i > 0 && i <= logprobs.size() ? &logprobs[i - 1] : nullptr});
  }
  return scored;
}

inline void append_scored(const CompletionOutput& sample, std::vector<ScoredToken>& scored) {
  for (size_t i = 0; i < sample.logprobs.size(); ++i) {
    scored.push_back({sample.token_ids[i], &sample.logprobs[i]});
  }
}

}  // namespace lockstep::protocol
