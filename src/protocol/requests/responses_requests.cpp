#include "protocol/requests/responses_requests.h"

#include <algorithm>

#include "protocol/requests/fields.h"

namespace lockstep::protocol {
namespace {

// The fields that mean here what they mean in a chat.
constexpr std::string_view kSameAsInChat =
    R"(["model", "stream", "temperature", "top_p", "tool_choice", "parallel_tool_calls", "metadata",
  "user", "safety_identifier", "service_tier", "prompt_cache_key", "prompt_cache_options",
  "prompt_cache_retention", "seed", "top_k", "min_p", "stop", "stop_token_ids", "min_tokens",
  "ignore_eos", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias",
  "skip_special_tokens", "chat_template_kwargs", "cache_salt", "priority", "session_id",
  "return_token_ids", "required_prefix_token_ids"])";
// The reasoning comes in plain text, which serves a later turn as its encrypted form would.
constexpr std::string_view kNeutralInResponses = R"({
  "store": [false], "background": [false], "truncation": ["disabled"], "top_logprobs": [0],
  "include": [[], ["reasoning.encrypted_content"]],
  "stream_options": [{}, {"include_obfuscation": false}]})";

void refuse_stored_state(Fields& fields) {
  for (const char* key : {"previous_response_id", "conversation", "prompt"}) {
    if (fields.take(key).is_null()) continue;
    fail<InvalidArgument>(
        "{} is not supported, since the server stores nothing; send the whole "
        "conversation in input",
        key);
  }
}

Json without_type(const Json& object) {
  Json::Object members = object.as_object();
  std::erase_if(members, [](const auto& member) {
    return member.first == "type" || member.second.is_null();
  });
  return members;
}

Json chat_tools(const Json& given) {
  if (given.is_null() || given.as_array().empty()) return nullptr;
  Json::Array tools;
  for (const Json& tool : given.as_array()) {
    if (tool["type"] != "function")
      fail<InvalidArgument>("the type {} is not supported, only function", tool["type"].excerpt());
    tool.at("name").as_string();
    tools.emplace_back(Json::Object{{"type", "function"}, {"function", without_type(tool)}});
  }
  return tools;
}

Json response_format_of(const Json& text) {
  Fields fields(text);
  const Json& format = fields.take("format");
  fields.allow_neutral(Json::parse(R"({"verbosity": ["medium"]})"));
  fields.refuse_others();
  if (format.is_null() || format["type"] != "json_schema") return format;
  return Json::Object{{"type", "json_schema"}, {"json_schema", without_type(format)}};
}

Json effort_of(const Json& reasoning) {
  Fields fields(reasoning);
  Json effort = fields.take("effort");
  fields.allow_neutral(Json::parse(R"({"summary": ["auto"], "generate_summary": ["auto"]})"));
  fields.refuse_others();
  return effort;
}

// Templates read a plain string best, and an answer's parts are pieces of one text.
Json joined_text(const Json& parts) {
  if (!parts.is_array()) return parts;
  std::string text;
  for (const Json& part : parts.as_array()) {
    if (!part["text"].is_string()) return parts;
    text += part["text"].as_string();
  }
  return text;
}

/// Gathers the items of one turn of the assistant into one message.
class MessageList {
 public:
  void add(const Json& item) {
    const Json& type = item["type"];
    if (type.is_null() || type == "message") return add_message(item);
    if (type == "reasoning") return add_reasoning(item);
    if (type == "function_call") return add_call(item);
    if (type != "function_call_output")
      fail<InvalidArgument>("items of the type {} are not supported", type.excerpt());
    messages_.emplace_back(Json::Object{
        {"role", "tool"}, {"tool_call_id", item.at("call_id")}, {"content", item.at("output")}});
  }

  Json::Array take() { return std::move(messages_); }

 private:
  /// The open turn, unless it has one of these fields already.
  Json& turn_without(std::initializer_list<const char*> keys) {
    const auto has = [&](const char* key) { return !messages_.back()[key].is_null(); };
    if (messages_.empty() || messages_.back()["role"] != "assistant" ||
        std::ranges::any_of(keys, has))
      messages_.emplace_back(Json::Object{{"role", "assistant"}});
    return messages_.back();
  }

  void add_message(const Json& item) {
    if (item["role"] == "assistant")
      return turn_without({"content"}).set("content", joined_text(item.at("content")));
    messages_.emplace_back(
        Json::Object{{"role", item.at("role")}, {"content", item.at("content")}});
  }

  void add_reasoning(const Json& item) {
    const bool has_content = item["content"].is_array() && !item["content"].as_array().empty();
    if (!has_content && !item["encrypted_content"].is_null())
      fail<InvalidArgument>("encrypted_content is not supported; send the reasoning's content");
    const Json text = joined_text(has_content ? item["content"] : item["summary"]);
    turn_without({"reasoning_content", "content", "tool_calls"}).set("reasoning_content", text);
  }

  void add_call(const Json& item) {
    Json& turn = turn_without({});
    Json::Array calls =
        turn["tool_calls"].is_null() ? Json::Array{} : turn["tool_calls"].as_array();
    if (calls.size() == kMaxCallsInTurn)
      fail<InvalidArgument>("a turn has more than the limit of {} calls", kMaxCallsInTurn);
    calls.emplace_back(Json::Object{
        {"id", item.at("call_id")},
        {"type", "function"},
        {"function",
         Json::Object{{"name", item.at("name")}, {"arguments", item.at("arguments")}}}});
    turn.set("tool_calls", std::move(calls));
  }

  static constexpr size_t kMaxCallsInTurn = 256;

  Json::Array messages_;
};

Json chat_messages(const std::optional<std::string>& instructions, const Json& input) {
  MessageList messages;
  if (instructions) messages.add(Json::Object{{"role", "system"}, {"content", *instructions}});
  if (!input.is_array()) {
    under_key("input", [&] {
      messages.add(Json::Object{{"role", "user"}, {"content", input.as_string()}});
    });
    return messages.take();
  }
  for (size_t index = 0; index < input.as_array().size(); ++index)
    under_key(fmt::format("input[{}]", index), [&] { messages.add(input.as_array()[index]); });
  return messages.take();
}

Json chat_body(Fields& fields) {
  const auto read = [&](std::string_view key, const auto& convert) {
    return under_key(key, [&] { return convert(fields.take(key)); });
  };
  refuse_stored_state(fields);
  Json chat = Json::Object{};
  static const Json kKeys = Json::parse(kSameAsInChat);
  for (const Json& key : kKeys.as_array()) chat.set(key.as_string(), fields.take(key.as_string()));
  chat.set("request_id", fields.text("request_id").value_or("resp_" + random_id()));
  chat.set("messages", chat_messages(fields.text("instructions"), fields.require("input")));
  chat.set("tools", read("tools", chat_tools));
  chat.set("response_format", read("text", response_format_of));
  chat.set("reasoning_effort", read("reasoning", effort_of));
  if (const std::optional<int> most = fields.integer("max_output_tokens"))
    chat.set("max_completion_tokens", *most);
  fields.allow_neutral(Json::parse(kNeutralInResponses));
  fields.refuse_others();
  return chat;
}

Json repeated_settings(const Json& body, const OpenAiStyle& style, const SamplingParams& params) {
  Json settings = Json::parse(R"({
    "instructions": null, "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
    "text": {"format": {"type": "text"}}, "reasoning": null, "metadata": {},
    "max_output_tokens": null, "store": false, "truncation": "disabled"})");
  for (const auto& [key, value] : body.as_object()) {
    if (!value.is_null() && settings.find(key) != nullptr) settings.set(key, value);
  }
  settings.set("model", style.model);
  settings.set("temperature", params.temperature);
  settings.set("top_p", params.top_p);
  return settings;
}

}  // namespace

ResponsesRequest parse_response_request(const Json& body, const Catalog& catalog) {
  Fields fields(body);
  auto [job, style] = parse_chat_completion(chat_body(fields), catalog);
  Json settings = repeated_settings(body, style, job.queries().front().request.params);
  return {std::move(job), {style.id, std::move(settings), style.return_token_ids}};
}

}  // namespace lockstep::protocol
