#include "text/tokenizer/decoder.h"

#include <charconv>
#include <cstdint>
#include <optional>

#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/component.h"

namespace lockstep::text {
namespace {

/// The byte that a token such as <0x0A> stands for.
std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace

Decoder::Decoder(const Json& config) : joins_with_spaces_(config.is_null()) {
  Stage stage = Stage::kTokens;
  for (const Json* step : steps_of(config, "decoders")) stage = add(*step, stage);
}

Decoder::Stage Decoder::add(const Json& config, Stage stage) {
  const std::string& type = type_of(config);
  if (type == "Fuse") return std::max(stage, Stage::kFused);
  if (type == "Strip" && stage == Stage::kFused && config.at("stop").as_int() == 0) {
    strip_ = {config.at("content").as_string(), static_cast<size_t>(config.at("start").as_int())};
    return Stage::kStripped;
  }
  if (type == "Replace" && stage == Stage::kTokens) {
    const std::string& content = config.at("content").as_string();
    replacements_.push_back({Regex::from_json(config.at("pattern")), content, content});
    return stage;
  }
  if (type == "Metaspace" && stage == Stage::kTokens) {
    const bool was_prepended = prepend_scheme_of(config) != PrependScheme::kNever;
    replacements_.push_back(
        {Regex::literal(config.at("replacement").as_string()), " ", was_prepended ? "" : " "});
    return stage;
  }
  if (type == "ByteFallback" && stage == Stage::kTokens) {
    byte_fallback_ = true;
    return Stage::kBytes;
  }
  if (type == "ByteLevel" && stage == Stage::kTokens) {
    byte_level_ = true;
    return Stage::kFused;
  }
  refuse_component("decoder", config,
                   "Replace or Metaspace, then ByteLevel or ByteFallback, then Fuse, then a Strip "
                   "of the start, in that order");
}

Decoder::Fragment Decoder::decode(std::string_view token, bool is_first) const {
  std::string text(token);
  if (joins_with_spaces_ && !is_first) text.insert(0, " ");
  for (const Replacement& step : replacements_) {
    text = step.pattern.replace(text, is_first ? step.content_in_first_token : step.content);
  }
  if (const auto byte = byte_fallback_ ? fallback_byte(text) : std::nullopt) {
    return {std::string(1, *byte), true};
  }
  // An added token may be plain text, with characters that the byte alphabet lacks.
  if (auto bytes = byte_level_ ? byte_level::bytes_of(text) : std::nullopt) {
    return {std::move(*bytes)};
  }
  return {std::move(text)};
}

}  // namespace lockstep::text
