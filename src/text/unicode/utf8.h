#pragma once

#include <cstddef>
#include <string>
#include <string_view>

/// Walking UTF-8. Only scan(), is_valid() and require_valid() take bytes that may be broken.
namespace lockstep::text::utf8 {

inline constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

struct Sequence {
  enum Kind { kWhole, kIncomplete, kInvalid };
  Kind kind;
  size_t size;  ///< Of the character, or of the bytes that one U+FFFD stands for.
};

/// Classifies the start of `bytes`, which is not empty.
Sequence scan(std::string_view bytes);
bool is_valid(std::string_view bytes);
/// Throws InvalidArgument: "<what> is not valid UTF-8 at byte 3".
void require_valid(std::string_view bytes, std::string_view what);

constexpr bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

/// The start of the character after the one at `position`.
inline size_t next(std::string_view text, size_t position) {
  ++position;
  while (position < text.size() && is_continuation(text[position])) ++position;
  return position;
}

/// The start of the character that ends at `position`.
inline size_t previous(std::string_view text, size_t position) {
  --position;
  while (position > 0 && is_continuation(text[position])) --position;
  return position;
}

/// Removes the first character from `text`, and returns it.
inline std::string_view pop_front(std::string_view& text) {
  const std::string_view character = text.substr(0, next(text, 0));
  text.remove_prefix(character.size());
  return character;
}

/// The code point that `text` starts with.
char32_t code_point(std::string_view text);
void append(std::string& text, char32_t code_point);
size_t count_characters(std::string_view text);

/// Unicode's White_Space property.
bool is_space(char32_t code_point);

}  // namespace lockstep::text::utf8
