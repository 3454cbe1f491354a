#pragma once

#include <span>
#include <string>
#include <string_view>

#include "text/tokenizer/tokenizer.h"

namespace lockstep::text {

/// Decodes token by token, in constant amortised time each.
class Detokenizer {
 public:
  /// Decoders strip a space from the start of a text. If `context`, the tokens that came before,
  /// holds any text, then this is not the start, and the space is kept.
  Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens,
              std::span<const TokenId> context = {});

  void push(TokenId id);
  /// Settles all text. A character that was left incomplete becomes U+FFFD.
  void finish();

  /// The whole characters so far.
  std::string_view text() const { return text_; }
  /// How much of text() no later token can change. The rest is an open run of byte-fallback
  /// tokens, which one bad byte would turn into U+FFFD as a whole.
  size_t settled() const { return run_length_ > 0 && !run_is_broken_ ? run_start_ : text_.size(); }
  /// Grows whenever unsettled text is replaced.
  size_t revision() const { return revision_; }

 private:
  void append(std::string_view character);
  void append_lossily(std::string_view bytes);
  void extend_byte_run(char byte);
  void break_byte_run();
  void close_byte_run();

  const Tokenizer* tokenizer_;
  bool skip_special_tokens_;
  bool at_first_token_;
  size_t strips_left_;
  std::string text_;
  std::string incomplete_;  // The first bytes of a character.
  size_t run_start_ = 0;
  size_t run_length_ = 0;  // In tokens.
  bool run_is_broken_ = false;
  size_t revision_ = 0;
};

}  // namespace lockstep::text
