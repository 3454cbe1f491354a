#include "text/chat/conversation.h"

#include <algorithm>

#include "base/error.h"
#include "text/tokenizer/vocabulary.h"

namespace lockstep::text {
namespace {

using ImageNames = std::vector<std::optional<std::string>>;

// NeMo Gym's names for the tokens of an assistant's turn.
constexpr const char* kTokenFields[] = {"prompt_token_ids", "generation_token_ids"};

Json parse_named(std::string_view text, std::string_view what) {
  try {
    return Json::parse(text);
  } catch (const InvalidArgument& error) {
    fail<InvalidArgument>("{}: {}", what, error.what());
  }
}

bool is_list_of_objects(const Json& value) {
  return value.is_array() && std::ranges::all_of(value.as_array(), &Json::is_object);
}

bool is_empty(const Json& value) {
  return value.is_null() || (value.is_array() && value.as_array().empty());
}

// Templates ask whether a key is there, while SDKs and tables fill the unused ones with null.
Json without_nulls(const Json& object) {
  Json::Object fields = object.as_object();
  std::erase_if(fields, [](const auto& field) { return field.second.is_null(); });
  return fields;
}

// OpenAI wraps a URL, and a table of `datasets` has an image's bytes or else its path.
Json unwrapped(const Json& image) {
  for (const char* key : {"url", "bytes", "path"}) {
    if (image.is_object() && !image[key].is_null()) return image[key];
  }
  return image;
}

/// Under OpenAI's key or one of transformers'. Nothing for a bare {"type": "image"}.
std::optional<std::string> image_named_by(const Json& part, std::string_view place) {
  for (const char* key : {"image_url", "image", "url", "path", "base64"}) {
    if (part[key].is_null()) continue;
    const Json value = unwrapped(part[key]);
    if (value.is_string()) return value.as_string();
    fail<InvalidArgument>(R"({}.{} must be a string or {{"url": ...}}, not {})", place, key,
                          part[key].excerpt());
  }
  if (part["type"] == "image") return std::nullopt;
  fail<InvalidArgument>("{} names no image", place);
}

Json type_of_part(const Json& part) {
  if (!part["type"].is_null()) return part["type"];
  return part["image_url"].is_null() ? "text" : "image_url";
}

Json read_part(const Json& part, std::string_view place, ImageNames& images) {
  if (part.is_string()) return text_part(part.as_string());
  if (part.is_object()) {
    const Json type = type_of_part(part);
    if (type == "image" || type == "image_url" || type == "input_image") {
      images.push_back(image_named_by(part, place));
      return Json::Object{{"type", "image"}};
    }
    const bool is_text = type == "text" || type == "input_text" || type == "output_text";
    const Json& text = part[is_text ? "text" : "refusal"];
    if ((is_text || type == "refusal") && text.is_string()) return text_part(text.as_string());
  }
  fail<InvalidArgument>("{} is {}, but a message's parts must be text or images", place,
                        part.excerpt());
}

Json read_parts(const Json& content, std::string_view place, ImageNames& images) {
  if (!content.is_array()) {
    fail<InvalidArgument>("{}.content must be a string or a list of parts, not {}", place,
                          content.excerpt());
  }
  if (content.as_array().empty()) return "";
  Json::Array parts;
  for (const Json& part : content.as_array()) {
    parts.push_back(read_part(part, fmt::format("{}.content[{}]", place, parts.size()), images));
  }
  return parts;
}

Json read_tool_calls(const Json& given, std::string_view place) {
  if (!is_list_of_objects(given)) {
    fail<InvalidArgument>("{}.tool_calls must be a list of objects, not {}", place,
                          given.excerpt());
  }
  Json::Array calls;
  for (const Json& call : given.as_array()) {
    if (!function_of(call)["name"].is_string()) {
      fail<InvalidArgument>("{}.tool_calls[{}] names no function", place, calls.size());
    }
    calls.push_back(without_nulls(call));
  }
  return calls;
}

void check_message(const Json& message, std::string_view place) {
  if (!message.is_object()) {
    fail<InvalidArgument>("{} must be an object, not {}", place, message.excerpt());
  }
  const Json& role = message["role"];
  if (role.is_null()) fail<InvalidArgument>("{} has no role", place);
  if (!role.is_string()) {
    fail<InvalidArgument>("{}.role must be a string, not {}", place, role.excerpt());
  }
  // An assistant's turn may hold only tool calls or reasoning.
  if (message["content"].is_null() && role != "assistant") {
    fail<InvalidArgument>("{} has no content", place);
  }
  // Other APIs carry a turn's substance in these, and no template reads them.
  for (const char* key : {"function_call", "audio", "images"}) {
    if (is_empty(message[key])) continue;
    fail<InvalidArgument>("{}.{} is not supported; a turn goes in content and tool_calls", place,
                          key);
  }
}

// As transformers does, under both names that templates read.
void offer_reasoning(const Json& given, Json& message) {
  for (const char* name : kReasoningFields) {
    if (given[name].is_null()) continue;
    if (given["thinking"].is_null()) message.set("thinking", given[name]);
    message.set("reasoning_content", given[name]);
    return;
  }
}

Json read_message(const Json& given, std::string_view place, ImageNames& images) {
  check_message(given, place);
  Json::Object fields;
  for (const auto& [key, value] : given.as_object()) {
    if (value.is_null() || (key == "tool_calls" && is_empty(value))) continue;
    if (std::ranges::count(kTokenFields, key) > 0) continue;
    if (key == "content" && !value.is_string()) {
      fields.emplace_back(key, read_parts(value, place, images));
    } else if (key == "tool_calls") {
      fields.emplace_back(key, read_tool_calls(value, place));
    } else {
      fields.emplace_back(key, value);
    }
  }
  Json message = std::move(fields);
  if (given["content"].is_null() && given["refusal"].is_string()) {
    message.set("content", given["refusal"]);
  }
  offer_reasoning(given, message);
  return message;
}

void check_variable(const std::string& name, const Json& value) {
  const bool is_reserved = name == "messages" || name == "add_generation_prompt" ||
                           (name == "continue_final_message" && value != false);
  if (is_reserved) fail<InvalidArgument>("{} is not supported as a template variable", name);
  if ((name == "tools" || name == "documents") && !value.is_null() && !is_list_of_objects(value)) {
    fail<InvalidArgument>("{} must be a list of objects, not {}", name, value.excerpt());
  }
}

Json read_variables(std::string_view text) {
  if (text.empty()) return Json::Object{};
  Json variables = parse_named(text, "the template's variables");
  if (!variables.is_object()) {
    fail<InvalidArgument>("the template's variables must be an object, not {}",
                          variables.excerpt());
  }
  for (const auto& [name, value] : variables.as_object()) check_variable(name, value);
  return variables;
}

// Each piece takes hundreds of bytes on its way through a template, however short its JSON is.
void check_piece_count(const Json::Array& messages, const Json& variables) {
  constexpr size_t kMaxPieces = 32'768;
  const auto length = [](const Json& list) { return list.is_array() ? list.as_array().size() : 0; };
  size_t pieces = messages.size() + length(variables["tools"]) + length(variables["documents"]);
  for (const Json& message : messages) {
    if (message.is_object()) pieces += length(message["content"]) + length(message["tool_calls"]);
  }
  if (pieces <= kMaxPieces) return;
  fail<InvalidArgument>(
      "the chat has {} messages, parts, tool calls, tools and documents; the limit is {}", pieces,
      kMaxPieces);
}

std::vector<TokenId> tokens_of_turn(const Json& message, size_t index) {
  std::vector<TokenId> tokens;
  for (const char* key : kTokenFields) {
    try {
      for (const Json& id : message[key].as_array()) tokens.push_back(token_id_of(id));
    } catch (const InvalidArgument& error) {
      fail<InvalidArgument>("messages[{}].{}: {}", index, key, error.what());
    }
  }
  return tokens;
}

// A message that is to be continued is not a finished turn.
void read_prefix(const Chat& chat, const Json::Array& messages, Conversation& conversation) {
  const std::vector<TokenId>& required = chat.required_prefix_token_ids;
  for (size_t count = messages.size(); count > 0; --count) {
    const Json& message = messages[count - 1];
    if (message["role"] != "assistant") continue;
    const bool has_tokens =
        std::ranges::any_of(kTokenFields, [&](const char* key) { return !is_empty(message[key]); });
    if (count == messages.size() && !chat.continued_field.empty()) {
      if (!has_tokens) continue;
      fail<InvalidArgument>(
          "a message with token ids cannot be continued; give those ids as a plain prompt");
    }
    if (required.empty() && !has_tokens) continue;
    conversation.prefix = required.empty() ? tokens_of_turn(message, count - 1) : required;
    conversation.prefix_messages = count;
    return;
  }
  if (!required.empty())
    fail<InvalidArgument>("required_prefix_token_ids needs an assistant's message to stand for");
}

}  // namespace

Conversation read_conversation(const Chat& chat) {
  const Json messages = parse_named(chat.messages_json, "messages");
  if (!messages.is_array() || messages.as_array().empty()) {
    fail<InvalidArgument>("messages must be a list of at least one message, not {}",
                          messages.excerpt());
  }
  Conversation conversation{.variables = read_variables(chat.variables_json),
                            .add_generation_prompt = chat.add_generation_prompt,
                            .continued_field = chat.continued_field};
  if (chat.add_generation_prompt && !chat.continued_field.empty())
    fail<InvalidArgument>("continue_final_message and add_generation_prompt cannot both be set");
  check_piece_count(messages.as_array(), conversation.variables);
  for (const Json& message : messages.as_array()) {
    const std::string place = fmt::format("messages[{}]", conversation.messages.size());
    conversation.messages.push_back(read_message(message, place, conversation.images));
  }
  read_prefix(chat, messages.as_array(), conversation);
  return conversation;
}

Json text_part(std::string text) {
  Json part = Json::Object{{"type", "text"}};
  part.set("text", std::move(text));
  return part;
}

const Json& function_of(const Json& tool) {
  return tool["function"].is_object() ? tool["function"] : tool;
}

Json with_function_member(Json tool, std::string_view key, Json value) {
  Json function = function_of(tool);
  function.set(key, std::move(value));
  if (!tool["function"].is_object()) return function;
  tool.set("function", std::move(function));
  return tool;
}

}  // namespace lockstep::text
