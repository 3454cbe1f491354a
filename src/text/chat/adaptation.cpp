#include "text/chat/adaptation.h"

#include <algorithm>
#include <map>

#include "text/chat/message_form.h"
#include "text/jinja/printing.h"
#include "text/reply/syntax.h"

namespace lockstep::text {
namespace {

bool mentions(std::string_view source, std::string_view text) {
  return source.find(text) != std::string_view::npos;
}

// OpenAI's newer name for `system`. A template that doesn't spell it out was not trained on it.
void rename_developer_role(std::string_view source, Json::Array& messages) {
  if (mentions(source, "'developer'") || mentions(source, "\"developer\"")) return;
  for (Json& message : messages) {
    if (message["role"] == "developer") message.set("role", "system");
  }
}

// gpt-oss's template shows a text beside a call as reasoning, and refuses a turn that has both,
// though the model writes such turns.
void move_preamble_into_reasoning(Json& message) {
  if (message["tool_calls"].is_null()) return;
  const std::optional<std::string> text = content_as_text(message);
  if (!text || text->empty()) return;
  const Json& before = message["thinking"];
  const bool has_both = before.is_string() && before != "";
  message.set("thinking", has_both ? before.as_string() + "\n" + *text : *text);
  message.set("content", "");
}

// A description is optional at OpenAI, but gpt-oss's template fails without one.
void add_missing_descriptions(Json& variables) {
  if (variables["tools"].is_null()) return;
  Json::Array tools = variables["tools"].as_array();
  for (Json& tool : tools) {
    if (function_of(tool)["description"].is_null())
      tool = with_function_member(tool, "description", "");
  }
  variables.set("tools", std::move(tools));
}

void give_calls_kimis_ids(Json::Array& messages) {
  std::map<std::string, std::string> renamed;
  size_t count = 0;
  for (Json& message : messages) {
    if (const Json& id = message["tool_call_id"];
        id.is_string() && renamed.contains(id.as_string()))
      message.set("tool_call_id", renamed[id.as_string()]);
    if (message["tool_calls"].is_null()) continue;
    Json::Array calls = message["tool_calls"].as_array();
    for (Json& call : calls) {
      const std::string name = function_of(call)["name"].as_string();
      const std::string id = call["id"].is_string() ? call["id"].as_string() : "";
      if (!is_kimi_call_id(id, name)) call.set("id", renamed[id] = kimi_call_id(name, count));
      ++count;
    }
    message.set("tool_calls", std::move(calls));
  }
}

// Phi-4-mini's template reads them there, as JSON in a string.
void move_tools_into_system_message(Conversation& conversation) {
  const Json& tools = conversation.variables["tools"];
  if (tools.is_null() || tools.as_array().empty()) return;
  Json::Array& messages = conversation.messages;
  if (messages.front()["role"] != "system")
    messages.insert(messages.begin(), Json::Object{{"role", "system"}, {"content", ""}});
  if (!messages.front()["tools"].is_null()) return;
  Json::Array functions;
  std::ranges::transform(tools.as_array(), std::back_inserter(functions), function_of);
  messages.front().set("tools", jinja::to_json(jinja::Value::from_json(functions), {}));
  conversation.variables.set("tools", nullptr);
}

}  // namespace

void adapt_to_template(std::string_view source, Conversation& conversation) {
  rename_developer_role(source, conversation.messages);
  const std::optional<CallFormat> format = choose_call_format("auto", source);
  if (!format) return;
  if (format == CallFormat::kHarmony) {
    std::ranges::for_each(conversation.messages, move_preamble_into_reasoning);
    add_missing_descriptions(conversation.variables);
  }
  if (format == CallFormat::kKimi) give_calls_kimis_ids(conversation.messages);
  if (format == CallFormat::kPhi && mentions(source, "message['tools']"))
    move_tools_into_system_message(conversation);
  // Those of Granite 3, SmolLM3 and Phi-4-mini offer tools, but read only a message's content.
  if (!mentions(source, "tool_calls") && syntax_of(*format).pattern.parameter.before.empty()) {
    for (Json& message : conversation.messages) move_calls_into_content(*format, message);
  }
}

}  // namespace lockstep::text
