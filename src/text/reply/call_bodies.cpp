#include "text/reply/call_bodies.h"

#include <algorithm>

#include "base/ascii.h"
#include "lockstep/error.h"
#include "text/jinja/printing.h"

namespace lockstep::text {
namespace {

std::optional<Json> json_in(std::string_view text) try {
  return Json::parse(text);
} catch (const InvalidArgument&) {
  return std::nullopt;
}

bool skip_prefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

bool skip_suffix(std::string_view& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  return true;
}

/// Returns what stands before the separator, and leaves what follows it.
std::optional<std::string_view> cut_at(std::string_view& text, std::string_view separator) {
  const size_t at = text.find(separator);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view before = text.substr(0, at);
  text.remove_prefix(at + separator.size());
  return before;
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

// Templates print scalars as Python does, and some print lists and objects so too.
std::optional<Json> literal_in(std::string_view text) { return json_in(python_as_json(text)); }

Json typed_value(std::string_view text, const std::vector<std::string>& types) {
  const auto allows = [&](std::string_view type) { return std::ranges::count(types, type) > 0; };
  std::optional<Json> literal = literal_in(trim(text));
  const bool is_meant =
      literal && !literal->is_string() && (!allows("string") || allows(type_name(*literal)));
  return is_meant ? std::move(*literal) : Json(text);
}

std::optional<Json> xml_parameters(std::string_view text, const ToolSignature& tool) {
  Json::Object arguments;
  for (; !text.empty(); text = trim(text)) {
    if (!skip_prefix(text, kXmlParameterOpener)) return std::nullopt;
    const auto key = cut_at(text, ">");
    auto value = cut_at(text, kXmlParameterCloser);
    if (!key || !value) return std::nullopt;
    skip_prefix(*value, "\n");
    skip_suffix(*value, "\n");
    const auto types = tool.parameter_types.find(std::string(*key));
    const bool is_known = types != tool.parameter_types.end();
    arguments.emplace_back(*key,
                           is_known ? typed_value(*value, types->second) : typed_value(*value, {}));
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
  const auto tool = std::ranges::find(tools, *name, &ToolSignature::name);
  return call_of(*name,
                 tool != tools.end() ? xml_parameters(body, *tool) : xml_parameters(body, {}));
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
