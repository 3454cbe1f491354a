#include "text/chat/message_form.h"

#include <algorithm>

#include "lockstep/error.h"
#include "text/jinja/printing.h"
#include "text/reply/syntax.h"

namespace lockstep::text {
namespace {

void join_parts(Json& message) {
  if (!message["content"].is_array()) return;
  const Json::Array& parts = message["content"].as_array();
  if (std::ranges::any_of(parts, [](const Json& part) { return part["type"] == "image"; })) return;
  std::string text;
  for (const Json& part : parts) {
    if (&part != &parts.front()) text += '\n';
    text += part["text"].as_string();
  }
  message.set("content", std::move(text));
}

void put_in_parts(Json& message) {
  if (!message["content"].is_string()) return;
  Json::Array parts;
  parts.push_back(text_part(message["content"].as_string()));
  message.set("content", std::move(parts));
}

void shape_content(Json& message, MessageForm::Content form) {
  if (form == MessageForm::Content::kAsGiven) return;
  if (message["content"].is_null()) message.set("content", "");
  if (form == MessageForm::Content::kString) {
    join_parts(message);
  } else {
    put_in_parts(message);
  }
}

Json as_object(const Json& arguments) {
  if (arguments.is_null() || arguments == "") return Json::Object{};
  if (!arguments.is_string()) return arguments;
  try {
    return Json::parse(arguments.as_string());
  } catch (const InvalidArgument&) {
    return arguments;  // A model wrote them, and the conversation goes on all the same.
  }
}

Json as_text(const Json& arguments) {
  if (arguments.is_string()) return arguments;
  return jinja::to_json(jinja::Value::from_json(as_object(arguments)), {});
}

void shape_tool_calls(Json& message, bool arguments_as_text) {
  if (message["tool_calls"].is_null()) return;
  Json::Array calls;
  for (const Json& call : message["tool_calls"].as_array()) {
    const Json& given = function_of(call)["arguments"];
    calls.push_back(with_function_member(call, "arguments",
                                         arguments_as_text ? as_text(given) : as_object(given)));
  }
  message.set("tool_calls", std::move(calls));
}

}  // namespace

Conversation in_form(Conversation conversation, MessageForm form) {
  for (Json& message : conversation.messages) {
    shape_content(message, form.content);
    shape_tool_calls(message, form.arguments_as_text);
  }
  return conversation;
}

std::optional<std::string> content_as_text(Json message) {
  shape_content(message, MessageForm::Content::kString);
  if (!message["content"].is_string()) return std::nullopt;
  return message["content"].as_string();
}

void move_calls_into_content(CallFormat format, Json& message) {
  if (message["tool_calls"].is_null()) return;
  const std::optional<std::string> text = content_as_text(message);
  if (!text) return;
  std::vector<ToolCall> calls;
  for (const Json& call : message["tool_calls"].as_array()) {
    const Json& function = function_of(call);
    calls.push_back({.name = function["name"].as_string(),
                     .arguments = as_text(as_object(function["arguments"])).as_string()});
  }
  message.set("content", *text + write_calls(format, calls));
  Json::Object fields = message.as_object();
  std::erase_if(fields, [](const auto& field) { return field.first == "tool_calls"; });
  message = std::move(fields);
}

}  // namespace lockstep::text
