#include "protocol/replies/chat_message.h"

namespace lockstep::protocol {

Json message_json(const AssistantMessage& message, std::optional<size_t> earlier_calls) {
  const bool has_more =
      !message.tool_calls.empty() || (earlier_calls && !message.reasoning.empty());
  Json json = Json::Object{
      {"content", message.content.empty() && has_more ? Json() : Json(message.content)}};
  if (!message.reasoning.empty()) {
    json.set("reasoning", message.reasoning);          // vLLM's name.
    json.set("reasoning_content", message.reasoning);  // SGLang's, DeepSeek's and the templates'.
  }
  Json::Array calls;
  for (const auto& [id, name, arguments] : message.tool_calls) {
    Json call = Json::Object{{"id", id},
                             {"type", "function"},
                             {"function", Json::Object{{"name", name}, {"arguments", arguments}}}};
    if (earlier_calls) call.set("index", *earlier_calls + calls.size());
    calls.push_back(std::move(call));
  }
  if (!calls.empty()) json.set("tool_calls", std::move(calls));
  return json;
}

}  // namespace lockstep::protocol
