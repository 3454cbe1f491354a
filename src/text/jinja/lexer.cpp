#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <cstdint>

#include "base/error.h"
#include "text/jinja/strings.h"
#include "text/unicode/utf8.h"

namespace lockstep::text::jinja {
namespace {

using strings::kNotFound;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }

/// The size of {% name %} at the start of `text`, up to its closing "-%}" or "%}"; or 0.
size_t match_bare_tag(std::string_view text, std::string_view name) {
  if (!text.starts_with("{%")) return 0;
  std::string_view rest = text.substr(2);
  if (rest.starts_with('-') || rest.starts_with('+')) rest.remove_prefix(1);
  rest = strings::lstrip(rest);
  if (!rest.starts_with(name)) return 0;
  rest = strings::lstrip(rest.substr(name.size()));
  return rest.starts_with("%}") || rest.starts_with("-%}") ? text.size() - rest.size() : 0;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> run() && {
    while (true) {
      read_text(find_tag());
      if (rest_.empty()) break;
      read_tag();
    }
    emit(Token::Kind::kEnd, "");
    return std::move(tokens_);
  }

 private:
  char peek(size_t offset) const { return offset < rest_.size() ? rest_[offset] : '\0'; }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    line_ += std::ranges::count(taken, '\n');
    return taken;
  }

  bool accept(std::string_view text) {
    return rest_.starts_with(text) && !take(text.size()).empty();
  }
  void skip_spaces() { take(rest_.size() - strings::lstrip(rest_).size()); }
  void emit(Token::Kind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), line_});
  }

  size_t find_tag() const {
    size_t at = rest_.find('{');
    while (at != kNotFound && std::string_view("{%#").find(peek(at + 1)) == kNotFound) {
      at = rest_.find('{', at + 1);
    }
    return at;
  }

  /// Takes the text before a tag, less the white space that the tag trims.
  void read_text(size_t size) {
    const bool starts_line = rest_.size() == source_.size() || rest_.data()[-1] == '\n';
    std::string_view text = take(size);
    if (peek(2) == '-') {
      text = strings::rstrip(text);
    } else if (!rest_.empty() && peek(1) != '{' && peek(2) != '+') {
      const size_t margin = text.rfind('\n') + 1;  // 0 if there is no line break.
      const bool is_indentation = strings::lstrip(text.substr(margin)).empty();
      if (is_indentation && (margin > 0 || starts_line)) text = text.substr(0, margin);
    }
    if (!text.empty()) emit(Token::Kind::kText, text);
  }

  void read_tag() {
    if (const size_t size = match_bare_tag(rest_, "raw")) return read_raw_block(size);
    const std::string_view opening = take(2);
    if (!accept("-")) accept("+");
    if (opening == "{#") return skip_comment();

    const std::string_view closing = opening == "{{" ? "}}" : "%}";
    emit(Token::Kind::kSymbol, opening);
    open_brackets_ = 0;
    for (skip_spaces(); open_brackets_ > 0 || !accept_closing(closing); skip_spaces()) {
      if (rest_.empty()) fail_at(line_, fmt::format("{} is never closed", opening));
      read_token();
    }
    emit(Token::Kind::kSymbol, closing);
  }

  /// Takes the end of a tag, and the white space that it trims.
  bool accept_closing(std::string_view closing) {
    const bool is_block = closing != "}}";
    const char sign = peek(0) == '-' || (peek(0) == '+' && is_block) ? peek(0) : '\0';
    const size_t sign_size = sign == '\0' ? 0 : 1;
    if (!rest_.substr(sign_size).starts_with(closing)) return false;
    take(sign_size + closing.size());
    if (sign == '-') skip_spaces();
    if (sign == '\0' && is_block) accept("\n");
    return true;
  }

  void skip_comment() {
    while (!accept_closing("#}")) {
      if (take(1).empty()) fail_at(line_, "a comment is never closed");
    }
  }

  void read_raw_block(size_t tag_size) {
    take(tag_size);
    if (!accept("%}")) accept_closing("%}");  // Here Jinja keeps the line break.
    size_t end = rest_.find("{%");
    while (end != kNotFound && match_bare_tag(rest_.substr(end), "endraw") == 0) {
      end = rest_.find("{%", end + 1);
    }
    if (end == kNotFound) fail_at(line_, "'raw' has no 'endraw'");
    read_text(end);
    take(match_bare_tag(rest_, "endraw"));
    accept_closing("%}");
  }

  void read_token() {
    if (is_digit(peek(0))) return read_number();
    if (peek(0) == '"' || peek(0) == '\'') return read_string();
    if (!is_letter(peek(0))) return read_symbol();
    size_t size = 1;
    while (is_letter(peek(size)) || is_digit(peek(size))) ++size;
    emit(Token::Kind::kName, take(size));
  }

  void read_symbol() {
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (accept(pair)) return emit(Token::Kind::kSymbol, pair);
    }
    const std::string_view symbol = take(utf8::next(rest_, 0));
    if (symbol.find_first_of("([{") == 0) {
      ++open_brackets_;
    } else if (symbol.find_first_of(")]}") == 0 && open_brackets_ > 0) {
      --open_brackets_;
    } else if (symbol.find_first_of("+-*/%~<>=.,:|") != 0) {
      fail_at(line_, fmt::format("unexpected '{}'", symbol));
    }
    emit(Token::Kind::kSymbol, symbol);
  }

  size_t end_of_digits(size_t at) const {
    while (is_digit(peek(at)) || (peek(at) == '_' && is_digit(peek(at + 1)))) ++at;
    return at;
  }

  void read_number() {
    size_t size = end_of_digits(0);
    const bool is_index = rest_.data()[-1] == '.';  // As in rows.0.1
    if (!is_index && peek(size) == '.' && is_digit(peek(size + 1))) size = end_of_digits(size + 1);
    if (!is_index && (peek(size) == 'e' || peek(size) == 'E')) {
      const size_t digits = size + (peek(size + 1) == '-' || peek(size + 1) == '+' ? 2 : 1);
      if (is_digit(peek(digits))) size = end_of_digits(digits);
    }
    emit(Token::Kind::kNumber, strings::replace(take(size), "_", ""));
  }

  void read_string() {
    const std::string_view quote = take(1);
    std::string text;
    while (!accept(quote)) {
      if (rest_.empty()) fail_at(line_, "a string is never closed");
      if (accept("\\")) {
        read_escape(text);
      } else {
        text += take(1);
      }
    }
    emit(Token::Kind::kString, text);
  }

  /// Python's escapes. One that it doesn't know keeps its backslash.
  void read_escape(std::string& text) {
    if (accept("\n")) return;
    if (accept("N")) fail_at(line_, "the escape \\N is not supported");
    if (accept("x")) return read_code_point(2, 16, text);
    if (accept("u")) return read_code_point(4, 16, text);
    if (accept("U")) return read_code_point(8, 16, text);
    const size_t octal_digits =
        std::min(rest_.substr(0, 3).find_first_not_of("01234567"), size_t{3});
    if (octal_digits > 0) return read_code_point(octal_digits, 8, text);
    const size_t known = std::string_view("\\'\"abfnrtv").find(peek(0));
    text += known == kNotFound ? '\\' : "\\'\"\a\b\f\n\r\t\v"[known];
    if (known != kNotFound) take(1);
  }

  void read_code_point(size_t size, int base, std::string& text) {
    const std::string_view digits = take(size);
    uint32_t point = 0;
    const char* end =
        std::from_chars(digits.data(), digits.data() + digits.size(), point, base).ptr;
    const bool is_surrogate = point >= 0xD800 && point <= 0xDFFF;
    if (static_cast<size_t>(end - digits.data()) != size || point > 0x10FFFF || is_surrogate) {
      fail_at(line_, "an escape stands for no character");
    }
    utf8::append(text, point);
  }

  std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  int open_brackets_ = 0;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  utf8::require_valid(source, "the template");
  std::string text = strings::replace(strings::replace(source, "\r\n", "\n"), "\r", "\n");
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).run();
}

void fail_at(int line, std::string_view cause) {
  fail<InvalidArgument>("line {}: {}", line, cause);
}

}  // namespace lockstep::text::jinja
