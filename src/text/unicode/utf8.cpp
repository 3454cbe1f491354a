#include "text/unicode/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdint>

#include "base/error.h"

namespace lockstep::text::utf8 {
namespace {

size_t valid_prefix(std::string_view bytes) {
  size_t position = 0;
  while (position < bytes.size()) {
    const Sequence sequence = scan(bytes.substr(position));
    if (sequence.kind != Sequence::kWhole) break;
    position += sequence.size;
  }
  return position;
}

}  // namespace

// utf8proc cannot tell a character that is cut short from one that is wrong.
Sequence scan(std::string_view bytes) {
  const uint8_t lead = bytes[0];
  if (lead < 0x80) return {Sequence::kWhole, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Sequence::kInvalid, 1};
  const size_t size = lead < 0xE0 ? 2 : (lead < 0xF0 ? 3 : 4);

  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  uint8_t low = lead == 0xE0 ? 0xA0 : (lead == 0xF0 ? 0x90 : 0x80);
  uint8_t high = lead == 0xED ? 0x9F : (lead == 0xF4 ? 0x8F : 0xBF);
  for (size_t i = 1; i < size; ++i) {
    if (i == bytes.size()) return {Sequence::kIncomplete, i};
    const uint8_t byte = bytes[i];
    if (byte < low || byte > high) return {Sequence::kInvalid, i};
    low = 0x80;
    high = 0xBF;
  }
  return {Sequence::kWhole, size};
}

bool is_valid(std::string_view bytes) { return valid_prefix(bytes) == bytes.size(); }

void require_valid(std::string_view bytes, std::string_view what) {
  const size_t size = valid_prefix(bytes);
  if (size < bytes.size())
    fail<InvalidArgument>("{} is not valid UTF-8 at byte {}", what, size + 1);
}

char32_t code_point(std::string_view text) {
  utf8proc_int32_t value = 0;
  utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &value);
  return value;
}

void append(std::string& text, char32_t code_point) {
  char bytes[4];
  text.append(bytes, utf8proc_encode_char(code_point, reinterpret_cast<uint8_t*>(bytes)));
}

size_t count_characters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, is_continuation);
}

bool is_space(char32_t code_point) {
  if (code_point < 0x80) return code_point == ' ' || (code_point >= '\t' && code_point <= '\r');
  const utf8proc_category_t category = utf8proc_category(code_point);
  return code_point == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
         category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

}  // namespace lockstep::text::utf8
