#include "text/reply/python_literals.h"

#include "text/reply/text_cuts.h"

namespace lockstep::text {
namespace {

// Takes a string off the text, which begins with its quote, and spells it as JSON does.
std::string take_python_string(std::string_view& text) {
  const std::string_view quote = text.substr(0, 1);
  std::string json = "\"";
  for (text.remove_prefix(1); !text.empty();) {
    if (skip_prefix(text, quote)) return json + '"';
    if (skip_prefix(text, "\\'")) {
      json += '\'';
    } else if (skip_prefix(text, "\\x")) {
      json += "\\u00";
    } else {
      const std::string_view piece = text.substr(0, text[0] == '\\' ? 2 : 1);
      json += piece == "\"" ? "\\\"" : piece;
      text.remove_prefix(piece.size());
    }
  }
  return json;
}

}  // namespace

std::string python_as_json(std::string_view text) {
  std::string json;
  while (!text.empty()) {
    if (text[0] == '\'' || text[0] == '"') {
      json += take_python_string(text);
    } else if (skip_prefix(text, "True")) {
      json += "true";
    } else if (skip_prefix(text, "False")) {
      json += "false";
    } else if (skip_prefix(text, "None")) {
      json += "null";
    } else {
      json += text[0];
      text.remove_prefix(1);
    }
  }
  return json;
}

std::string_view take_python_argument(std::string_view& text) {
  const std::string_view all = text;
  for (int depth = 0; !text.empty() && (depth > 0 || text[0] != ',');) {
    if (text[0] == '\'' || text[0] == '"') {
      take_python_string(text);
      continue;
    }
    if (text[0] == '[' || text[0] == '{') ++depth;
    if (text[0] == ']' || text[0] == '}') --depth;
    text.remove_prefix(1);
  }
  const std::string_view argument = all.substr(0, all.size() - text.size());
  skip_prefix(text, ",");
  return argument;
}

}  // namespace lockstep::text
