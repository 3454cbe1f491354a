#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/reply/syntax.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep::grammar {

/// Writes a grammar in Lark's notation for the patterns of text/reply.
class LarkWriter {
 public:
  explicit LarkWriter(const text::Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  /// An expression for pieces of text, each of which may be a special token or one of CallPattern's
  /// placeholders. `name` is plain text, and `arguments` an expression.
  std::string sequence(const text::Texts& pieces, std::string_view name = {},
                       std::string_view arguments = {}) const;
  /// An expression for any text, up to and with the first `closer`. If that is a special token, the
  /// text spells out neither it nor any of `others`, since a parser would take those for the
  /// tokens.
  std::string text_until(std::string_view closer, std::span<const std::string_view> others = {});
  /// Adds a rule, and returns its name.
  std::string define(std::string_view expression, std::string_view attributes = {});
  std::string grammar(std::string_view start) const;

 private:
  std::optional<TokenId> special_token(std::string_view text) const;

  const text::Tokenizer& tokenizer_;
  std::string rules_;
  int count_ = 0;
};

}  // namespace lockstep::grammar
