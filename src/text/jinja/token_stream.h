#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "text/jinja/lexer.h"
#include "text/jinja/nesting.h"

namespace lockstep::text::jinja {

/// The parsers' cursor. A word is a name or a symbol; no text or string is ever taken for one.
class TokenStream {
 public:
  static constexpr int kMaxNesting = 200;

  explicit TokenStream(std::string_view source) : tokens_(tokenize(source)) {}

  const Token& peek(size_t ahead = 0) const {
    return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
  }

  const Token& next() {
    const Token& token = peek();
    ++position_;
    return token;
  }

  bool at(std::string_view word, size_t ahead = 0) const {
    const Token& token = peek(ahead);
    const bool is_word = token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol;
    return is_word && token.text == word;
  }

  bool at_any(std::initializer_list<std::string_view> words, size_t ahead = 0) const {
    return std::ranges::any_of(words, [&](std::string_view word) { return at(word, ahead); });
  }

  bool accept(std::string_view word) {
    if (!at(word)) return false;
    next();
    return true;
  }

  void expect(std::string_view word) {
    if (!accept(word)) fail_expecting(fmt::format("'{}'", word));
  }

  const std::string& expect_name() {
    if (peek().kind != Token::Kind::kName) fail_expecting("a name");
    return next().text;
  }

  /// Calls `read_item` for each item of a comma-separated list, and takes its `closing` bracket.
  template <typename ReadItem>
  void read_list(std::string_view closing, ReadItem read_item) {
    while (!accept(closing)) {
      read_item();
      if (!at(closing)) expect(",");
    }
  }

  [[noreturn]] void fail_expecting(std::string_view what) const {
    if (peek().kind == Token::Kind::kEnd) fail<InvalidArgument>("expected {} before the end", what);
    fail<InvalidArgument>("expected {}, not '{}'", what, peek().text);
  }

  Nesting nest() { return {depth_, kMaxNesting}; }

 private:
  std::vector<Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
};

}  // namespace lockstep::text::jinja
