#include "fields/structured_outputs.h"

#include <algorithm>

#include "fields/request_fields.h"

namespace lockstep {
namespace {

constexpr std::string_view kAnyObject = R"({"type":"object"})";
constexpr std::string_view kResponseFormat = "response_format";

// Each other name, and the member of `structured_outputs` that it stands for.
constexpr std::pair<std::string_view, std::string_view> kStructureAliases[] = {
    {kResponseFormat, "json"},
    {"guided_json", "json"},
    {"guided_regex", "regex"},
    {"guided_choice", "choice"},
    {"guided_grammar", "grammar"},
    {"guided_whitespace_pattern", "whitespace_pattern"},
    {"json_schema", "json"},
    {"regex", "regex"},
    {"ebnf", "grammar"}};

// A table's cell holds JSON as text.
Json unless_text(const Json& value) {
  return value.is_string() ? Json::parse(value.as_string()) : value;
}

template <typename T>
void set_once(T& member, T value) {
  if (value == T()) fail<InvalidArgument>("it is empty");
  if (member != T() && member != value)
    fail<InvalidArgument>("another field of the request says otherwise");
  member = std::move(value);
}

std::vector<std::string> read_choices(const Json& value) {
  std::vector<std::string> choices;
  const Json list = unless_text(value);
  for (const Json& item : list.as_array()) choices.push_back(item.as_string());
  return choices;
}

void set_member(std::string_view key, const Json& value, StructuredOutputs& wanted) {
  if (key == "json") {
    set_once(wanted.json, value.is_string() ? value.as_string() : value.dump());
  } else if (key == "json_object") {
    if (value.as_bool()) set_once(wanted.json, std::string(kAnyObject));
  } else if (key == "regex") {
    set_once(wanted.regex, value.as_string());
  } else if (key == "choice") {
    set_once(wanted.choice, read_choices(value));
  } else if (key == "grammar") {
    set_once(wanted.grammar, value.as_string());
  } else if (key == "whitespace_pattern") {
    set_once(wanted.whitespace_pattern, std::optional(value.as_string()));
  } else if (key == "disable_any_whitespace") {
    if (value.as_bool()) set_once(wanted.whitespace_pattern, std::optional<std::string>(""));
  } else if (key == "begins_after") {
    wanted.begins_after = value.as_string();
  } else if (key == "if_opened_by") {
    wanted.if_opened_by = value.as_string();
  } else if (key == "disable_additional_properties") {
    if (value.as_bool()) fail<InvalidArgument>("set additionalProperties to false in the schema");
  } else if (key == "disable_fallback") {
    value.as_bool();  // There is no other library to fall back on.
  } else {
    fail<InvalidArgument>("it is not supported; give json, json_object, regex, choice or grammar");
  }
}

// Null for plain text. A schema is always enforced, so `strict` changes nothing.
Json schema_of_format(const Json& format) {
  const Json& type = format.at("type");
  if (type == "text") return nullptr;
  if (type == "json_object" && format["schema"].is_null()) return kAnyObject;
  if (type == "json_object") return format["schema"];  // As llama.cpp's clients send it.
  if (type != "json_schema") {
    fail<InvalidArgument>("the type {} is not supported; use text, json_object or json_schema",
                          type.excerpt());
  }
  const Json& described = format.at("json_schema");
  if (described["schema"].is_null()) fail<InvalidArgument>("json_schema has no schema");
  return described["schema"];
}

}  // namespace

StructuredOutputs parse_structured_outputs(const Json& object) {
  StructuredOutputs wanted;
  for (const auto& member : object.as_object()) {
    if (member.second.is_null()) continue;
    under_key(Json(member.first).excerpt(),
              [&] { set_member(member.first, member.second, wanted); });
  }
  return wanted;
}

Json to_json(const StructuredOutputs& wanted) {
  Json::Object object;
  if (!wanted.json.empty()) object.emplace_back("json", wanted.json);
  if (!wanted.regex.empty()) object.emplace_back("regex", wanted.regex);
  if (!wanted.choice.empty()) object.emplace_back("choice", wanted.choice);
  if (!wanted.grammar.empty()) object.emplace_back("grammar", wanted.grammar);
  if (wanted.whitespace_pattern)
    object.emplace_back("whitespace_pattern", *wanted.whitespace_pattern);
  if (!wanted.begins_after.empty()) object.emplace_back("begins_after", wanted.begins_after);
  if (!wanted.if_opened_by.empty()) object.emplace_back("if_opened_by", wanted.if_opened_by);
  return object.empty() ? Json() : Json(std::move(object));
}

bool is_structure_alias(std::string_view key) {
  return std::ranges::any_of(kStructureAliases,
                             [&](const auto& names) { return names.first == key; });
}

void read_structure_aliases(const std::function<const Json&(std::string_view)>& member,
                            StructuredOutputs& wanted) {
  bool has_own = !member("structured_outputs").is_null();
  for (const auto& names : kStructureAliases) {
    const Json& given = member(names.first);
    if (given.is_null() || given == "") continue;  // An empty cell.
    if (!std::exchange(has_own, true)) wanted = {};
    under_key(names.first, [&] {
      const Json value =
          names.first == kResponseFormat ? schema_of_format(unless_text(given)) : given;
      if (!value.is_null()) set_member(names.second, value, wanted);
    });
  }
}

}  // namespace lockstep
