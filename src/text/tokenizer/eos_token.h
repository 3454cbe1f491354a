#pragma once

#include <optional>

#include "lockstep/info.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep::text {

/// The id of the eos_token that a tokenizer's config names, if the model has one for it.
inline std::optional<TokenId> find_eos_token(const TokenizerInfo& config,
                                             const Tokenizer& tokenizer, int vocab_size) {
  const auto eos = config.special_tokens.find("eos_token");
  if (eos == config.special_tokens.end() || eos->second.empty()) return std::nullopt;
  for (TokenId id = 0; id < vocab_size; ++id) {
    if (tokenizer.spelling(id, /*skip_special_tokens=*/false) == eos->second) return id;
  }
  return std::nullopt;
}

}  // namespace lockstep::text
