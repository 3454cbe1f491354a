#pragma once

#include <optional>
#include <string>

#include "text/jinja/value.h"

namespace lockstep::text::jinja {

/// Python's str(). An undefined value is empty.
std::string to_string(const Value& value);

/// The options of Python's json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string to_json(const Value& value, const JsonStyle& style);

/// The value as a string marked `safe`, escaped as HTML unless it was one already.
Value to_markup(const Value& value);

}  // namespace lockstep::text::jinja
