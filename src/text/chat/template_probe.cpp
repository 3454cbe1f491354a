#include "text/chat/template_probe.h"

#include <fmt/format.h>

#include <charconv>

#include "text/reply/call_bodies.h"

namespace lockstep::text {
namespace {

// A marker is this stem and a number. Digits survive any escaping and any change of case.
constexpr std::string_view kStem = "9071842653";
constexpr size_t kNumberDigits = 9;
// No template knows a key of this name, so it shows only where a whole part is printed.
constexpr std::string_view kUnknownKey = "9071842654";

bool is_blank(std::string_view text) {
  return text.find_first_not_of(" \t\r\n") == std::string_view::npos;
}

}  // namespace

TemplateProbe::TemplateProbe(Conversation conversation) : twin_(std::move(conversation)) {
  mark_list("tools");
  mark_list("documents");
  for (size_t index = 0; index < twin_.messages.size(); ++index) {
    const std::string place = fmt::format("messages[{}]", index);
    mark_content(twin_.messages[index], place);
    mark_tool_calls(twin_.messages[index], place);
  }
}

std::string TemplateProbe::new_marker(std::string name) {
  names_.push_back(std::move(name));
  return fmt::format("{}{:0{}}", kStem, names_.size() - 1, kNumberDigits);
}

void TemplateProbe::mark_list(const char* variable) {
  if (twin_.variables[variable].is_null()) return;
  Json::Array items;
  for (const Json& item : twin_.variables[variable].as_array()) {
    items.push_back(marked_item(item, fmt::format("{}[{}]", variable, items.size())));
  }
  twin_.variables.set(variable, std::move(items));
}

// A tool is known by its name. A document has no fixed keys, so any one of its texts will do.
Json TemplateProbe::marked_item(Json item, const std::string& name) {
  if (item["function"].is_object() || item["name"].is_string()) {
    return with_function_member(std::move(item), "name", new_marker(name));
  }
  std::string marker;
  Json::Object fields = item.as_object();
  for (auto& [key, value] : fields) {
    if (!value.is_string() || key == "type") continue;
    if (marker.empty()) marker = new_marker(name);
    value = marker;
  }
  return fields;
}

void TemplateProbe::mark_content(Json& message, const std::string& place) {
  const std::string role = message["role"].excerpt();
  // Models write line breaks around their calls, and nothing is lost with those.
  const bool has_calls = !message["tool_calls"].is_null();
  const auto marked = [&](const Json& text, std::string_view part) -> Json {
    if (has_calls ? is_blank(text.as_string()) : text.as_string().empty()) return text;
    return new_marker(fmt::format("{}.content{}, whose role is {}", place, part, role));
  };
  const Json& content = message["content"];
  if (content.is_string()) {
    message.set("content", marked(content, ""));
  } else if (content.is_array()) {
    Json::Array parts;
    for (Json part : content.as_array()) {
      if (part["type"] == "text") {
        part.set("text", marked(part["text"], fmt::format("[{}]", parts.size())));
      }
      part.set(kUnknownKey, true);
      parts.push_back(std::move(part));
    }
    message.set("content", std::move(parts));
  }
}

void TemplateProbe::mark_tool_calls(Json& message, const std::string& place) {
  if (message["tool_calls"].is_null()) return;
  Json::Array calls;
  for (const Json& call : message["tool_calls"].as_array()) {
    const std::string name = fmt::format("{}.tool_calls[{}]", place, calls.size());
    Json marked = with_function_member(call, "name", new_marker(name));
    if (call["id"].is_string() &&
        is_kimi_call_id(call["id"].as_string(), function_of(call)["name"].as_string()))
      marked.set("id", kimi_call_id(function_of(marked)["name"].as_string(), 0));
    const Json& arguments = function_of(call)["arguments"];
    if (arguments != Json(Json::Object{})) {
      Json marker = new_marker("the arguments of " + name);
      if (arguments.is_object()) marker = Json::Object{{"value", marker}};
      marked = with_function_member(std::move(marked), "arguments", std::move(marker));
    }
    calls.push_back(std::move(marked));
  }
  message.set("tool_calls", std::move(calls));
}

std::optional<std::vector<std::string>> TemplateProbe::left_out_of(std::string_view prompt) const {
  if (prompt.find(kUnknownKey) != std::string_view::npos) return std::nullopt;
  std::vector<bool> is_shown(names_.size());
  for (size_t at = prompt.find(kStem); at != std::string_view::npos; at = prompt.find(kStem, at)) {
    at += kStem.size();
    const std::string_view digits = prompt.substr(at, kNumberDigits);
    size_t number = names_.size();
    std::from_chars(digits.data(), digits.data() + digits.size(), number);
    if (number < names_.size()) is_shown[number] = true;
  }
  std::vector<std::string> missing;
  for (size_t number = 0; number < names_.size(); ++number) {
    if (!is_shown[number]) missing.push_back(names_[number]);
  }
  return missing;
}

}  // namespace lockstep::text
