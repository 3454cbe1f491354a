#include "text/jinja/printing.h"

#include <utf8proc.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"
#include "text/unicode/utf8.h"

namespace lockstep::text::jinja {
namespace {

using Type = Value::Type;

// fmt, like Python, prints the shortest digits that read back, with the same switch to exponents.
std::string float_to_string(double value) {
  if (std::isnan(value)) return "nan";
  const std::string text = fmt::format("{}", value);
  return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
}

bool is_printable(char32_t point) {
  const char group = utf8proc_category_string(point)[0];
  return point == ' ' || (group != 'C' && group != 'Z');
}

/// Quotes a string. `escape` gives the spelling of a character, or nothing to leave it as it is.
template <typename Escape>
std::string quote(std::string_view text, char mark, Escape escape) {
  std::string result(1, mark);
  while (!text.empty()) {
    const std::string_view character = utf8::pop_front(text);
    if (character[0] == mark || character[0] == '\\') {
      result.append("\\").append(character);
    } else if (const size_t at = std::string_view("\n\r\t").find(character); at < 3) {
      result.append("\\").append(1, "nrt"[at]);
    } else {
      const std::string escaped = escape(utf8::code_point(character));
      result += escaped.empty() ? character : escaped;
    }
  }
  return result + mark;
}

std::string quote_as_python(std::string_view text) {
  const auto contains = [&](char mark) { return text.find(mark) != std::string_view::npos; };
  return quote(text, contains('\'') && !contains('"') ? '"' : '\'', [](uint32_t point) {
    if (is_printable(point)) return std::string();
    if (point <= 0xFF) return fmt::format("\\x{:02x}", point);
    return point <= 0xFFFF ? fmt::format("\\u{:04x}", point) : fmt::format("\\U{:08x}", point);
  });
}

std::string quote_as_json(std::string_view text, bool ensure_ascii) {
  return quote(text, '"', [&](uint32_t point) -> std::string {
    if (point == '\b') return "\\b";
    if (point == '\f') return "\\f";
    if (point >= ' ' && (point <= '~' || !ensure_ascii)) return {};
    if (point <= 0xFFFF) return fmt::format("\\u{:04x}", point);
    const uint32_t offset = point - 0x10000;
    return fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + (offset >> 10), 0xDC00 + (offset & 0x3FF));
  });
}

std::string repr(const Value& value) {
  if (value.is_undefined()) return "Undefined";
  if (!value.is_string()) return to_string(value);
  const std::string quoted = quote_as_python(value.as_string());
  return value.type() == Type::kMarkup ? "Markup(" + quoted + ")" : quoted;
}

std::string repr(const Dict::value_type& entry) {
  return repr(entry.first) + ": " + repr(entry.second);
}

template <typename Item>
std::string join_reprs(const std::vector<Item>& items) {
  std::string text;
  for (const Item& item : items) text.append(&item == items.data() ? "" : ", ").append(repr(item));
  return text;
}

class JsonWriter {
 public:
  explicit JsonWriter(const JsonStyle& style) : style_(style) {}

  void write(const Value& value) {
    if (value.is_string()) {
      text += quote_as_json(value.as_string(), style_.ensure_ascii);
    } else if (value.type() == Type::kList || value.type() == Type::kTuple) {
      write_items(value.as_list(), "[]");
    } else if (value.is_dict()) {
      Dict entries = value.as_dict();
      if (style_.sort_keys) std::ranges::stable_sort(entries, less, &Dict::value_type::first);
      write_items(entries, "{}");
    } else {
      text += scalar(value);
    }
  }

  std::string text;

 private:
  static std::string scalar(const Value& value) {
    if (value.is_none()) return "null";
    if (value.type() == Type::kBool) return value.truthy() ? "true" : "false";
    if (!value.is_number()) fail<InvalidArgument>("JSON cannot hold {}", value.describe());
    if (value.long_number() != nullptr) return to_string(value);
    const double number = value.as_double();
    if (std::isinf(number)) return number > 0 ? "Infinity" : "-Infinity";
    return std::isnan(number) ? "NaN" : to_string(value);
  }

  void write(const Dict::value_type& entry) {
    write(entry.first.is_string() ? entry.first : Value(scalar(entry.first)));
    text += style_.key_separator;
    write(entry.second);
  }

  template <typename Item>
  void write_items(const std::vector<Item>& items, std::string_view brackets) {
    text += brackets[0];
    ++depth_;
    for (const Item& item : items) {
      if (&item != items.data()) text += style_.item_separator;
      start_line();
      write(item);
      require_within_size_limit(text.size());
    }
    --depth_;
    if (!items.empty()) start_line();
    text += brackets[1];
  }

  void start_line() {
    if (!style_.indent) return;
    require_within_size_limit(text.size() + depth_ * style_.indent->size());
    text += '\n';
    for (int i = 0; i < depth_; ++i) text += *style_.indent;
  }

  const JsonStyle& style_;
  int depth_ = 0;
};

}  // namespace

std::string to_string(const Value& value) {
  if (const Json* number = value.long_number()) return number->dump();
  switch (value.type()) {
    case Type::kUndefined: return "";
    case Type::kNone: return "None";
    case Type::kBool: return value.truthy() ? "True" : "False";
    case Type::kInt: return std::to_string(value.as_int());
    case Type::kFloat: return float_to_string(value.as_double());
    case Type::kString:
    case Type::kMarkup: return value.as_string();
    case Type::kList: return "[" + join_reprs(value.as_list()) + "]";
    case Type::kTuple:
      return "(" + join_reprs(value.as_list()) + (value.length() == 1 ? ",)" : ")");
    case Type::kDict: return "{" + join_reprs(value.as_dict()) + "}";
    default: fail<InvalidArgument>("printing {} is not supported", value.describe());
  }
}

std::string to_json(const Value& value, const JsonStyle& style) {
  JsonWriter writer(style);
  writer.write(value);
  return std::move(writer.text);
}

Value to_markup(const Value& value) {
  if (value.type() == Type::kMarkup) return value;
  return {strings::escape_html(to_string(value)), Type::kMarkup};
}

}  // namespace lockstep::text::jinja
