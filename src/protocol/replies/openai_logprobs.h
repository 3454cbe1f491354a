#pragma once

#include <span>

#include "base/json/json.h"
#include "protocol/replies/scored_token.h"
#include "protocol/replies/token_names.h"

/// The shapes that log-probabilities have in OpenAI's and vLLM's replies.
namespace lockstep::protocol {

class OpenAiLogprobs {
 public:
  OpenAiLogprobs(const TokenNames& names, bool tokens_as_ids)
      : names_(names), tokens_as_ids_(tokens_as_ids) {}

  Json for_completion(std::span<const ScoredToken> scored,
                      const std::vector<int64_t>& text_offsets) const;
  Json for_chat(std::span<const ScoredToken> scored) const;
  /// vLLM's /inference/v1/generate.
  static Json for_tokens(std::span<const ScoredToken> scored);
  /// vLLM's `prompt_logprobs`.
  Json for_prompt(std::span<const ScoredToken> scored) const;

 private:
  std::string name(TokenId token) const;
  Json top_by_name(const ScoredToken& chosen) const;
  Json::Object chat_entry(TokenId token, float logprob) const;
  Json top_by_id(const ScoredToken& chosen) const;

  const TokenNames& names_;
  bool tokens_as_ids_;
};

}  // namespace lockstep::protocol
