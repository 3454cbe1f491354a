#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "text/jinja/value.h"
#include "text/unicode/utf8.h"

namespace lockstep::text::jinja::strings {
namespace {

// Python also counts the four ASCII separators.
bool is_space(std::string_view text) {
  const char32_t point = utf8::code_point(text);
  return utf8::is_space(point) || (point >= 0x1C && point <= 0x1F);
}

bool is_stripped(std::string_view character, Delimiter characters) {
  return characters ? find(*characters, character) != kNotFound : is_space(character);
}

bool ends_line(char32_t point) {
  return (point >= '\n' && point <= '\r') || (point >= 0x1C && point <= 0x1E) || point == 0x85 ||
         point == 0x2028 || point == 0x2029;
}

void add_part(Parts& parts, std::string_view part) {
  require_within_size_limit(parts.size() * sizeof(Value));
  parts.push_back(part);
}

Parts split_at_spaces(std::string_view text, int64_t max_splits) {
  Parts parts;
  for (text = lstrip(text); !text.empty(); text = lstrip(text)) {
    size_t end = std::ssize(parts) == max_splits ? text.size() : 0;
    while (end < text.size() && !is_space(text.substr(end))) end = utf8::next(text, end);
    add_part(parts, text.substr(0, end));
    text.remove_prefix(end);
  }
  return parts;
}

std::string reverse_characters(std::string_view text) {
  std::string reversed;
  while (!text.empty()) {
    const size_t last = utf8::previous(text, text.size());
    reversed += text.substr(last);
    text = text.substr(0, last);
  }
  return reversed;
}

template <typename Convert>
std::string map_code_points(std::string_view text, Convert convert) {
  std::string result;
  while (!text.empty()) utf8::append(result, convert(utf8::code_point(utf8::pop_front(text))));
  return result;
}

}  // namespace

std::string_view lstrip(std::string_view text, Delimiter characters) {
  for (std::string_view rest = text; !rest.empty(); text = rest) {
    if (!is_stripped(utf8::pop_front(rest), characters)) break;
  }
  return text;
}

std::string_view rstrip(std::string_view text, Delimiter characters) {
  while (!text.empty()) {
    const size_t last = utf8::previous(text, text.size());
    if (!is_stripped(text.substr(last), characters)) break;
    text = text.substr(0, last);
  }
  return text;
}

std::string_view strip(std::string_view text, Delimiter characters) {
  return rstrip(lstrip(text, characters), characters);
}

Parts split(std::string_view text, Delimiter separator, int64_t max_splits) {
  if (!separator) return split_at_spaces(text, max_splits);
  if (separator->empty()) fail<InvalidArgument>("cannot split at an empty separator");
  Parts parts;
  while (std::ssize(parts) != max_splits) {
    const size_t end = find(text, *separator);
    if (end == kNotFound) break;
    add_part(parts, text.substr(0, end));
    text.remove_prefix(end + separator->size());
  }
  parts.push_back(text);
  return parts;
}

Parts rsplit(std::string_view text, Delimiter separator, int64_t max_splits) {
  const std::string mirror = reverse_characters(text);
  const std::string mirrored_separator = reverse_characters(separator.value_or(""));
  Parts parts = split(mirror, separator ? Delimiter(mirrored_separator) : separator, max_splits);
  for (std::string_view& part : parts) {
    const size_t end = text.size() - (part.data() - mirror.data());
    part = text.substr(end - part.size(), part.size());
  }
  std::ranges::reverse(parts);
  return parts;
}

Parts split_lines(std::string_view text) {
  Parts lines;
  while (!text.empty()) {
    size_t end = 0;
    while (end < text.size() && !ends_line(utf8::code_point(text.substr(end)))) {
      end = utf8::next(text, end);
    }
    add_part(lines, text.substr(0, end));
    text.remove_prefix(end);
    if (text.starts_with("\r\n")) text.remove_prefix(1);
    utf8::pop_front(text);
  }
  return lines;
}

std::string replace(std::string_view text, std::string_view old, std::string_view replacement,
                    int64_t max_count) {
  std::string result;
  for (int64_t count = 0; count != max_count; ++count) {
    const size_t at = find(text, old);
    if (at == kNotFound) break;
    result.append(text.substr(0, at)).append(replacement);
    require_within_size_limit(result.size());
    text.remove_prefix(at + old.size());
    if (old.empty() && text.empty()) break;
    if (old.empty()) result += utf8::pop_front(text);
  }
  return result.append(text);
}

size_t find(std::string_view text, std::string_view part) {
  if (part.empty()) return 0;
  if (text.empty()) return kNotFound;
  const void* at = ::memmem(text.data(), text.size(), part.data(), part.size());
  return at == nullptr ? kNotFound : static_cast<const char*>(at) - text.data();
}

std::string upper(std::string_view text) {
  return map_code_points(replace(text, "ß", "SS"), utf8proc_toupper);
}

std::string lower(std::string_view text) { return map_code_points(text, utf8proc_tolower); }

std::string capitalize(std::string_view text) {
  const std::string first = map_code_points(utf8::pop_front(text), utf8proc_totitle);
  return first + lower(text);
}

std::string title(std::string_view text) {
  bool in_word = false;
  return map_code_points(text, [&](char32_t point) {
    const bool is_cased = utf8proc_toupper(point) != utf8proc_tolower(point);
    return std::exchange(in_word, is_cased) ? utf8proc_tolower(point) : utf8proc_totitle(point);
  });
}

std::string escape_html(std::string_view text) {
  std::string result;
  for (const char byte : text) {
    switch (byte) {
      case '&': result += "&amp;"; break;
      case '<': result += "&lt;"; break;
      case '>': result += "&gt;"; break;
      case '"': result += "&#34;"; break;
      case '\'': result += "&#39;"; break;
      default: result += byte;
    }
  }
  return result;
}

}  // namespace lockstep::text::jinja::strings
