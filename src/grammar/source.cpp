#include "grammar/source.h"

#include <algorithm>

#include "base/error.h"
#include "base/json/json.h"
#include "grammar/calendar.h"
#include "grammar/gbnf.h"

namespace lockstep::grammar {
namespace {

// One space, or a new line and its indent. With no bound, a weak model may never leave a gap.
constexpr const char* kUsualWhitespace = R"( |\n[ \t]{0,32})";
// The time to compile an object grows with the square of its properties.
constexpr size_t kMostMembers = 2'000;
constexpr const char* kLibraryOptions = "x-guidance";

// The library refuses the keywords that it cannot enforce, but for this one case.
void check_min_properties(const Json& schema) {
  const Json& least = schema["minProperties"];
  const size_t required = schema["required"].is_array() ? schema["required"].as_array().size() : 0;
  if (least.is_number() && least.nearest_double() > static_cast<double>(required) + 1) {
    fail<InvalidArgument>(
        "minProperties may exceed the number of required properties by 1 at most, since no grammar "
        "can keep further keys distinct");
  }
}

void check_schema(const Json& value) {
  if (value.is_array()) std::ranges::for_each(value.as_array(), check_schema);
  if (!value.is_object()) return;
  const Json& required = value["required"];
  if (value.as_object().size() > kMostMembers ||
      (required.is_array() && required.as_array().size() > kMostMembers))
    fail<InvalidArgument>("an object in it has more than the limit of {} keys", kMostMembers);
  check_min_properties(value);
  for (const auto& [key, member] : value.as_object()) check_schema(member);
}

// As one terminal, so that the parser does not branch for each choice.
std::string choice_source(const std::vector<std::string>& choices) {
  std::string lark = "start: CHOICE\nCHOICE: ";
  for (const std::string& choice : choices) {
    // Lark's strings are JSON's, but for DEL.
    for (const char c : Json(choice).dump()) lark += c == '\x7F' ? "\\u007f" : std::string(1, c);
    lark += '|';
  }
  lark.pop_back();
  return lark;
}

// The library would drop such a backslash.
std::string regex_source(const std::string& regex) {
  const size_t backslashes = regex.size() - (regex.find_last_not_of('\\') + 1);
  if (backslashes % 2 != 0) fail<InvalidArgument>("it ends with a lone backslash");
  return regex;
}

// Lark's regexes end at a slash, and hold no line break.
std::string regex_literal(std::string_view regex) {
  std::string literal = "/";
  bool is_escaped = false;
  for (const char c : regex) {
    const bool is_syntax = c == '/' || c == '\n' || c == '\r';
    if (is_syntax && is_escaped) literal.pop_back();
    literal += is_syntax ? fmt::format("\\x{:02X}", int{c}) : std::string(1, c);
    is_escaped = c == '\\' && !is_escaped;
  }
  return literal + "/";
}

}  // namespace

std::string schema_source(Json schema, const std::optional<std::string>& whitespace_pattern) {
  if (schema == Json(true)) schema = Json::Object{};
  if (schema.find(kLibraryOptions) != nullptr)
    fail<InvalidArgument>("{} is not supported; use whitespace_pattern", kLibraryOptions);
  check_schema(schema);
  schema = with_real_dates(schema);
  const std::string whitespace = whitespace_pattern.value_or(kUsualWhitespace);
  schema.set(kLibraryOptions, whitespace.empty()
                                  ? Json::Object{{"whitespace_flexible", false}}
                                  : Json::Object{{"whitespace_pattern", whitespace}});
  return schema.dump();
}

Source source_of(const StructuredOutputs& wanted) {
  if (!wanted.json.empty())
    return {"json_schema", schema_source(Json::parse(wanted.json), wanted.whitespace_pattern)};
  if (!wanted.regex.empty()) return {"regex", regex_source(wanted.regex)};
  if (!wanted.choice.empty()) return {"lark", choice_source(wanted.choice)};
  return {"lark", is_gbnf(wanted.grammar) ? gbnf_to_lark(wanted.grammar) : wanted.grammar};
}

std::string lark_expression(const StructuredOutputs& wanted) {
  const std::string text = source_of(wanted).text;
  if (!wanted.json.empty()) return "%json " + text;
  return wanted.regex.empty() ? "%lark {\n" + text + "\n}" : regex_literal(text);
}

const char* kind_of(const StructuredOutputs& wanted) {
  if (!wanted.json.empty()) return "the JSON schema";
  if (!wanted.regex.empty()) return "the regex";
  return wanted.choice.empty() ? "the grammar" : "the list of choices";
}

}  // namespace lockstep::grammar
