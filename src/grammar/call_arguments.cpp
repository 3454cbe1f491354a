#include "grammar/call_arguments.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "grammar/source.h"

namespace lockstep::grammar {
namespace {

// With one space at most between its tokens, as templates write it.
std::string json_rule(const Json& schema) { return "%json " + schema_source(schema, " "); }

bool has_only_keys(const Json& schema, const text::Texts& keys) {
  return schema.is_object() && std::ranges::all_of(schema.as_object(), [&](const auto& member) {
           return std::ranges::count(keys, member.first) > 0;
         });
}

bool lists_its_keys(const Json& schema) {
  const Json& properties = schema["properties"];
  const auto is_listed = [&](const Json& key) {
    return key.is_string() && properties.find(key.as_string()) != nullptr;
  };
  return properties.is_object() &&
         has_only_keys(schema, {"type", "properties", "required", "additionalProperties", "title",
                                "description", "$defs", "$schema"}) &&
         (!schema["required"].is_array() ||
          std::ranges::all_of(schema["required"].as_array(), is_listed));
}

// As at OpenAI, a tool without a schema has no parameters. Keys that a schema does not name would
// only let the model ramble.
Json arguments_schema(const Json& function) {
  Json schema = function["parameters"];
  if (!schema.is_object() || schema.as_object().empty())
    schema = Json::Object{{"properties", Json::Object{}}};
  if (schema["type"].is_null()) schema.set("type", "object");
  if (lists_its_keys(schema) && schema["additionalProperties"].is_null())
    schema.set("additionalProperties", false);
  return schema;
}

}  // namespace

CallArguments::CallArguments(const text::CallPattern& pattern, LarkWriter& writer)
    : pattern_(pattern), writer_(writer) {
  if (pattern.parameter.has_bare_strings())
    bare_string_ = writer.text_until(pattern.parameter.closer);
}

std::string CallArguments::of(const Json& function) {
  const Json schema = arguments_schema(function);
  std::string object = writer_.sequence(pattern_.object, "", json_rule(schema));
  const auto parameters = parameters_of(schema);
  return parameters ? joined(*parameters) : object;
}

std::optional<std::vector<CallArguments::Parameter>> CallArguments::parameters_of(
    const Json& schema) const {
  if (pattern_.parameter.before.empty() || !lists_its_keys(schema)) return std::nullopt;
  const Json::Array required =
      schema["required"].is_array() ? schema["required"].as_array() : Json::Array{};
  std::vector<Parameter> parameters;
  for (const auto& [key, property] : schema["properties"].as_object()) {
    const std::optional<std::string> value = value_of(property, schema["$defs"]);
    if (!value || key.empty() ||
        key.find_first_of(pattern_.parameter.not_in_key) != std::string::npos)
      return std::nullopt;
    parameters.push_back({key, *value + " " + writer_.sequence({pattern_.parameter.after}),
                          std::ranges::count(required, Json(key)) > 0});
  }
  return parameters;
}

// Of a string that stands bare, no keyword but `enum` can be enforced.
std::optional<std::string> CallArguments::value_of(Json schema, const Json& definitions) const {
  const text::ParameterPattern& parameter = pattern_.parameter;
  const std::vector<std::string> types = text::types_of(schema);
  if (!schema.is_object() || (parameter.has_bare_strings() && types.empty())) return std::nullopt;
  const std::string closer = writer_.sequence({parameter.padding, parameter.closer});
  if (!parameter.has_bare_strings() || std::ranges::count(types, "string") == 0) {
    if (!definitions.is_null()) schema.set("$defs", definitions);
    return fmt::format("{} {}", json_rule(schema), closer);
  }
  if (types.size() > 1 ||
      !has_only_keys(schema, {"type", "enum", "title", "description", "default", "examples"}))
    return std::nullopt;
  if (!schema["enum"].is_array()) return bare_string_;
  std::vector<std::string> options;
  for (const Json& option : schema["enum"].as_array()) options.push_back(option.dump());
  return fmt::format("({}) {}", fmt::join(options, " | "), closer);
}

std::string CallArguments::joined(const std::vector<Parameter>& parameters) {
  const text::ParameterPattern& pattern = pattern_.parameter;
  const std::string separator = writer_.sequence({pattern.separator});
  std::vector<std::string> beginnings;  // One for each parameter that may be the first.
  std::string rest;                     // All that follow this one, each after a separator.
  bool needs_any = false;
  for (auto each = parameters.rbegin(); each != parameters.rend(); ++each) {
    const std::string rule =
        writer_.define(writer_.sequence(pattern.before, each->key) + each->value);
    if (each->is_required) beginnings.clear();
    beginnings.push_back(fmt::format("{} {}", rule, rest));
    rest = writer_.define(
        fmt::format("({} {}){} {}", separator, rule, each->is_required ? "" : "?", rest));
    needs_any |= each->is_required;
  }
  if (beginnings.empty()) return "";
  return fmt::format("({}){}", fmt::join(beginnings, " | "), needs_any ? "" : "?");
}

}  // namespace lockstep::grammar
