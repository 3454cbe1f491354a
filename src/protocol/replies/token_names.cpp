#include "protocol/replies/token_names.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/json/json.h"

namespace lockstep::protocol {
namespace {

bool has_tokenizer(const Engine& engine) try {
  engine.token_bytes(0);
  return true;
} catch (const InvalidArgument&) {
  return false;
}

bool survives_json(const std::string& bytes) {
  const auto is_ascii = [](unsigned char byte) { return byte < 0x80; };
  return std::ranges::all_of(bytes, is_ascii) || Json::parse(Json(bytes).dump()) == Json(bytes);
}

}  // namespace

TokenNames::TokenNames(const Engine& engine)
    : engine_(engine), has_tokenizer_(has_tokenizer(engine)) {}

std::string TokenNames::bytes(TokenId token) const {
  return has_tokenizer_ ? engine_.token_bytes(token) : "";
}

std::string TokenNames::name(TokenId token) const {
  std::string text = bytes(token);
  if (text.empty()) return by_id(token);
  if (survives_json(text)) return text;
  std::string escaped = "bytes:";
  for (const unsigned char byte : text) escaped += fmt::format("\\x{:02x}", byte);
  return escaped;
}

std::string TokenNames::by_id(TokenId token) { return fmt::format("token_id:{}", token); }

bool TokenNames::is_special(TokenId token) const {
  return has_tokenizer_ &&
         engine_.detokenize({&token, 1}, /*skip_special_tokens=*/true) != text({token});
}

std::string TokenNames::text(const std::vector<TokenId>& tokens) const {
  return has_tokenizer_ ? engine_.detokenize(tokens, /*skip_special_tokens=*/false) : "";
}

}  // namespace lockstep::protocol
