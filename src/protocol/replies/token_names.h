#pragma once

#include <string>

#include "lockstep/engine.h"

namespace lockstep::protocol {

/// How replies spell single tokens. It works for a model without a tokenizer too.
class TokenNames {
 public:
  explicit TokenNames(const Engine& engine);

  /// Empty if the token has none.
  std::string bytes(TokenId token) const;
  /// Its text. A part of a character is "bytes:\xe2\x80", as OpenAI writes it, and a token without
  /// text goes by its id.
  std::string name(TokenId token) const;
  /// "token_id:7", as vLLM writes it.
  static std::string by_id(TokenId token);
  /// Whether skip_special_tokens leaves it out of a text.
  bool is_special(TokenId token) const;
  /// With the special tokens.
  std::string text(const std::vector<TokenId>& tokens) const;

 private:
  const Engine& engine_;
  bool has_tokenizer_;
};

}  // namespace lockstep::protocol
