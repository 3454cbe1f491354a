#include "grammar/lark_writer.h"

#include <fmt/format.h>

#include <utility>

namespace lockstep::grammar {

// Neighbouring texts become one literal, since the lexer never goes back to split one differently.
std::string LarkWriter::sequence(const text::Texts& pieces, std::string_view name,
                                 std::string_view arguments) const {
  std::string expression;
  std::string literal;
  const auto add = [&](std::string_view next) {
    if (!literal.empty()) expression += Json(std::exchange(literal, {})).dump() + " ";
    expression.append(next).append(" ");
  };
  for (const std::string_view piece : pieces) {
    if (piece == text::CallPattern::kName) {
      literal += name;
    } else if (piece == text::CallPattern::kArguments) {
      add(arguments);
    } else if (piece == text::CallPattern::kIndex) {
      add("/[0-9]{1,5}/");
    } else if (const std::optional<TokenId> id = special_token(piece)) {
      add(fmt::format("<[{}]>", *id));
    } else {
      literal += piece;
    }
  }
  add("");
  return expression;
}

std::string LarkWriter::text_until(std::string_view closer,
                                   std::span<const std::string_view> others) {
  constexpr std::string_view kAnyText = R"(/(\n|.)*/)";
  std::string spelling = Json(closer).dump();
  const std::optional<TokenId> id = special_token(closer);
  if (!id) return define(fmt::format("{} {}", kAnyText, spelling), "[lazy]");
  for (const std::string_view other : others) spelling += " | " + Json(other).dump();
  const std::string terminal = fmt::format("TEXT_{}", count_++);
  rules_ += fmt::format("{0}: {1} & ~({1} ({2}) {1})\n", terminal, kAnyText, spelling);
  return fmt::format("{} <[{}]>", terminal, *id);
}

std::string LarkWriter::define(std::string_view expression, std::string_view attributes) {
  std::string name = fmt::format("rule_{}", count_++);
  rules_ += fmt::format("{}{}: {}\n", name, attributes, expression);
  return name;
}

std::string LarkWriter::grammar(std::string_view start) const {
  return fmt::format("start: {}\n{}", start, rules_);
}

std::optional<TokenId> LarkWriter::special_token(std::string_view text) const {
  for (const TokenId id : tokenizer_.encode(text, /*add_special_tokens=*/false)) {
    const bool is_special = !tokenizer_.spelling(id, /*skip_special_tokens=*/true);
    if (is_special && tokenizer_.bytes_of(id) == text) return id;
  }
  return std::nullopt;
}

}  // namespace lockstep::grammar
