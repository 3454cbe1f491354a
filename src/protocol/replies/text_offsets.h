#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "protocol/replies/token_names.h"

namespace lockstep::protocol {

/// Where each token begins in the text of one choice, in characters: OpenAI's `text_offset`.
class TextOffsets {
 public:
  /// `names` must outlive it.
  TextOffsets(const TokenNames& names, bool skip_special_tokens)
      : names_(names), skip_special_tokens_(skip_special_tokens) {}

  /// The text need not spell all of its tokens: a tokenizer may add some, and rewrite others.
  void add_prompt(std::string_view text, std::span<const TokenId> tokens);
  void add_output(std::span<const TokenId> tokens);
  /// Of the tokens that were added since the last call.
  std::vector<int64_t> take();

 private:
  void pass(std::string_view bytes);

  const TokenNames& names_;
  bool skip_special_tokens_;
  std::vector<int64_t> offsets_;
  int64_t characters_ = 0;
  int missing_bytes_ = 0;  // Of the last character.
};

}  // namespace lockstep::protocol
