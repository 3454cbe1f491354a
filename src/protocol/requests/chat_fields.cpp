#include "protocol/requests/chat_fields.h"

namespace lockstep::protocol {
namespace {

// As in transformers, a string names the field to continue.
std::string continued_field_of(const Json& given) {
  if (given.is_string()) return given.as_string();
  return !given.is_null() && to_flag(given) ? "content" : "";
}

// The Responses API names a function without the inner object.
void read_tool_choice(const Json& given, Chat& chat) {
  if (given.is_null() || given == "auto") return;
  chat.tool_choice = given == "none" ? ToolChoice::kNone : ToolChoice::kRequired;
  if (given == "none" || given == "required") return;
  if (given.is_object() && given["type"] == "function") {
    const Json& name = (given["function"].is_object() ? given["function"] : given)["name"];
    if (name.is_string()) chat.required_tool = name.as_string();
  }
  if (!chat.required_tool.empty()) return;
  fail<InvalidArgument>(
      R"(expected "auto", "none", "required" or {{"type": "function", "function": {{"name": ...}}}}, )"
      "not {}",
      given.excerpt());
}

}  // namespace

void read_turn_fields(Fields& fields, Chat& chat) {
  const auto read = [&](std::string_view key, const auto& convert) {
    return under_key(key, [&] { return convert(fields.take(key)); });
  };
  chat.continued_field = read("continue_final_message", continued_field_of);
  chat.add_generation_prompt = fields.flag(
      "add_generation_prompt", chat.add_generation_prompt && chat.continued_field.empty());
  chat.required_prefix_token_ids = read("required_prefix_token_ids", [](const Json& given) {
    return given.is_null() ? std::vector<TokenId>() : parse_token_ids(given);
  });
  read("tool_choice", [&](const Json& given) { read_tool_choice(given, chat); });
  chat.parallel_tool_calls = fields.flag("parallel_tool_calls", true);
}

}  // namespace lockstep::protocol
