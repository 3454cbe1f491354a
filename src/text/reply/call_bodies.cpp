#include "text/reply/call_bodies.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/ascii.h"
#include "lockstep/error.h"
#include "text/jinja/printing.h"
#include "text/reply/harmony.h"
#include "text/reply/python_literals.h"
#include "text/reply/text_cuts.h"

namespace lockstep::text {
namespace {

std::optional<Json> json_in(std::string_view text) try {
  return Json::parse(text);
} catch (const InvalidArgument&) {
  return std::nullopt;
}

// The arguments are spelled as templates spell them, so that the turn renders as it was sampled.
std::optional<ToolCall> call_of(std::string_view name, const std::optional<Json>& arguments) try {
  if (name.empty() || name.find('\n') != std::string_view::npos) return std::nullopt;
  if (!arguments || !arguments->is_object()) return std::nullopt;
  return ToolCall{.name = std::string(name),
                  .arguments = jinja::to_json(jinja::Value::from_json(*arguments), {})};
} catch (const InvalidArgument&) {
  return std::nullopt;  // No template could take them either.
}

const char* type_name(const Json& value) {
  if (value.is_null()) return "null";
  if (value.is_bool()) return "boolean";
  if (value.is_number()) return "number";
  if (value.is_string()) return "string";
  return value.is_array() ? "array" : "object";
}

// Templates print scalars as Python does, and some print lists and objects so too.
std::optional<Json> literal_in(std::string_view text) { return json_in(python_as_json(text)); }

const std::vector<std::string>& types_in(ToolSignatures tools, std::string_view name,
                                         std::string_view key) {
  static const std::vector<std::string> kUnknown;
  const auto tool = std::ranges::find(tools, name, &ToolSignature::name);
  if (tool == tools.end()) return kUnknown;
  const auto types = tool->parameter_types.find(std::string(key));
  return types == tool->parameter_types.end() ? kUnknown : types->second;
}

Json typed_value(std::string_view text, const std::vector<std::string>& types) {
  const auto allows = [&](std::string_view type) { return std::ranges::count(types, type) > 0; };
  std::optional<Json> literal = literal_in(trim(text));
  const bool is_meant =
      literal && !literal->is_string() && (!allows("string") || allows(type_name(*literal)));
  return is_meant ? std::move(*literal) : Json(text);
}

std::optional<Json> xml_parameters(std::string_view text, std::string_view name,
                                   ToolSignatures tools) {
  Json::Object arguments;
  for (; !text.empty(); text = trim(text)) {
    if (!skip_prefix(text, kXmlParameterOpener)) return std::nullopt;
    const auto key = cut_at(text, ">");
    auto value = cut_at(text, kXmlParameterCloser);
    if (!key || !value) return std::nullopt;
    skip_prefix(*value, "\n");
    skip_suffix(*value, "\n");
    arguments.emplace_back(*key, typed_value(*value, types_in(tools, name, *key)));
  }
  return arguments;
}

std::optional<Json> glm_parameters(std::string_view text, std::string_view name,
                                   ToolSignatures tools) {
  Json::Object arguments;
  for (; !text.empty(); text = trim(text)) {
    if (!skip_prefix(text, kGlmKeyOpener)) return std::nullopt;
    const auto key = cut_at(text, kGlmKeyCloser);
    text = trim(text);
    if (!key || !skip_prefix(text, kGlmValueOpener)) return std::nullopt;
    const auto value = cut_at(text, kGlmValueCloser);
    if (!value) return std::nullopt;
    arguments.emplace_back(*key, typed_value(*value, types_in(tools, name, *key)));
  }
  return arguments;
}

bool is_python_name(std::string_view text) {
  return !text.empty() && text.find_first_of(kNotInPythonName) == std::string_view::npos;
}

std::optional<Json> python_parameters(std::string_view text) {
  if (skip_prefix(text, "**")) return literal_in(text);
  Json::Object arguments;
  for (; !text.empty(); text = trim(text)) {
    const auto key = cut_at(text, "=");
    if (!key || !is_python_name(trim(*key))) return std::nullopt;
    std::optional<Json> value = literal_in(take_python_argument(text));
    if (!value) return std::nullopt;
    arguments.emplace_back(trim(*key), std::move(*value));
  }
  return arguments;
}

void add_types(const Json& schema, std::vector<std::string>& types) {
  if (!schema.is_object()) return;
  const auto items = [&](const char* key) {
    return schema[key].is_array() ? schema[key].as_array() : Json::Array{};
  };
  Json::Array names = items("type");
  names.push_back(schema["type"]);
  for (const Json& name : names) {
    if (name.is_string()) types.push_back(name == "integer" ? "number" : name.as_string());
  }
  for (const Json& value : items("enum")) types.emplace_back(type_name(value));
  if (const Json* value = schema.find("const")) types.emplace_back(type_name(*value));
  for (const char* key : {"anyOf", "oneOf"}) {
    for (const Json& option : items(key)) add_types(option, types);
  }
}

}  // namespace

std::optional<ToolCall> read_json_body(std::string_view body, ToolSignatures /*tools*/) {
  const std::optional<Json> call = json_in(body);
  if (!call || !call->is_object() || !(*call)["name"].is_string()) return std::nullopt;
  const Json* arguments = nullptr;
  for (const auto& [key, value] : call->as_object()) {
    if (key == "name" || key == "id" || key == "type") continue;
    if (arguments != nullptr || (key != "arguments" && key != "parameters")) return std::nullopt;
    arguments = &value;
  }
  const std::string& name = (*call)["name"].as_string();
  if (arguments == nullptr) return call_of(name, Json::Object{});
  return call_of(name, arguments->is_string() ? json_in(arguments->as_string()) : *arguments);
}

std::optional<ToolCall> read_deepseek_body(std::string_view body, ToolSignatures /*tools*/) {
  auto name = cut_at(body, kDeepSeekSeparator);
  body = trim(body);
  if (name == "function" && skip_suffix(body, "```")) name = cut_at(body, "```json");
  return name ? call_of(trim(*name), json_in(body)) : std::nullopt;
}

std::optional<ToolCall> read_mistral_body(std::string_view body, ToolSignatures /*tools*/) {
  const auto head = cut_at(body, kMistralArguments);
  if (!head) return std::nullopt;
  return call_of(trim(head->substr(0, head->find(kMistralCallId))), json_in(body));
}

std::optional<ToolCall> read_xml_body(std::string_view body, ToolSignatures tools) {
  body = trim(body);
  if (!skip_prefix(body, kXmlFunctionOpener) || !skip_suffix(body, kXmlFunctionCloser))
    return std::nullopt;
  const auto name = cut_at(body, ">");
  if (!name) return std::nullopt;
  body = trim(body);
  if (body.starts_with('{')) return call_of(*name, json_in(body));
  return call_of(*name, xml_parameters(body, *name, tools));
}

std::optional<ToolCall> read_glm_body(std::string_view body, ToolSignatures tools) {
  body = trim(body);
  const std::string_view name = body.substr(0, body.find_first_of(" \n<{"));
  body = trim(body.substr(name.size()));
  return call_of(name, body.starts_with('{') ? json_in(body) : glm_parameters(body, name, tools));
}

std::optional<ToolCall> read_kimi_body(std::string_view body, ToolSignatures /*tools*/) {
  const auto head = cut_at(body, kKimiArguments);
  if (!head) return std::nullopt;
  const std::string_view id = trim(*head);
  std::string_view name = id.substr(0, id.rfind(':'));
  skip_prefix(name, kFunctionsPrefix);
  std::optional<ToolCall> call = call_of(name, json_in(body));
  if (call && is_kimi_call_id(id, name)) call->id = id;
  return call;
}

std::optional<ToolCall> read_python_body(std::string_view body, ToolSignatures /*tools*/) {
  const auto name = cut_at(body, "(");
  if (!name || !is_python_name(*name) || !skip_suffix(body, ")")) return std::nullopt;
  return call_of(*name, python_parameters(trim(body)));
}

std::optional<ToolCall> read_harmony_body(std::string_view body, ToolSignatures /*tools*/) {
  const auto header = cut_at(body, harmony::kMessage);
  if (!header) return std::nullopt;
  std::string_view name = harmony::read_header(*header).recipient;
  return skip_prefix(name, kFunctionsPrefix) ? call_of(name, json_in(body)) : std::nullopt;
}

std::string kimi_call_id(std::string_view name, size_t index) {
  return fmt::format("{}{}:{}", kFunctionsPrefix, name, index);
}

bool is_kimi_call_id(std::string_view id, std::string_view name) {
  return skip_prefix(id, kFunctionsPrefix) && skip_prefix(id, name) && id.starts_with(':');
}

std::vector<std::string> types_of(const Json& schema) {
  std::vector<std::string> types;
  add_types(schema, types);
  std::ranges::sort(types);
  types.erase(std::unique(types.begin(), types.end()), types.end());
  return types;
}

ToolSignature signature_of(const Json& function) {
  ToolSignature signature{function["name"].as_string()};
  const Json& parameters = function["parameters"];
  if (!parameters.is_object() || !parameters["properties"].is_object()) return signature;
  for (const auto& [name, schema] : parameters["properties"].as_object())
    signature.parameter_types[name] = types_of(schema);
  return signature;
}

}  // namespace lockstep::text
