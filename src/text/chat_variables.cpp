#include "text/chat_variables.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"

namespace lockstep::text {
namespace {

Json parse_part(std::string_view text, std::string_view what) {
  try {
    return Json::parse(text);
  } catch (const InvalidArgument& error) {
    fail<InvalidArgument>("{}: {}", what, error.what());
  }
}

bool is_list_of_objects(const Json& value) {
  return value.is_array() && std::ranges::all_of(value.as_array(), &Json::is_object);
}

void check_message(const Json& message, size_t index) {
  if (!message.is_object()) {
    fail<InvalidArgument>("messages[{}] must be an object, not {}", index, message.excerpt());
  }
  const Json& role = message["role"];
  if (role.is_null()) fail<InvalidArgument>("messages[{}] has no role", index);
  if (!role.is_string()) {
    fail<InvalidArgument>("messages[{}].role must be a string, not {}", index, role.excerpt());
  }
  // An assistant's turn may hold only tool calls or reasoning.
  const Json& content = message["content"];
  if (content.is_null() && role != "assistant") {
    fail<InvalidArgument>("messages[{}] has no content", index);
  }
  if (!content.is_null() && !content.is_string() && !is_list_of_objects(content)) {
    fail<InvalidArgument>("messages[{}].content must be a string or a list of objects, not {}",
                          index, content.excerpt());
  }
}

/// As transformers does, drops null fields and offers reasoning under the names templates read.
Json normalize_message(const Json& message) {
  Json::Object fields = message.as_object();
  std::erase_if(fields, [](const auto& field) { return field.second.is_null(); });
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    if (message[name].is_null()) continue;
    fields.emplace(fields.begin(), "thinking", message[name]);
    fields.emplace_back("reasoning_content", message[name]);
    break;
  }
  return fields;
}

jinja::Value read_messages(std::string_view text) {
  const Json messages = parse_part(text, "messages");
  if (!messages.is_array() || messages.as_array().empty()) {
    fail<InvalidArgument>("messages must be a list of at least one message, not {}",
                          messages.excerpt());
  }
  jinja::List result;
  for (const Json& message : messages.as_array()) {
    check_message(message, result.size());
    result.push_back(jinja::Value::from_json(normalize_message(message)));
  }
  return result;
}

void check_variable(const std::string& name, const Json& value) {
  const bool is_reserved = name == "messages" || name == "add_generation_prompt" ||
                           (name == "continue_final_message" && value != false);
  if (is_reserved) fail<InvalidArgument>("{} is not supported as a template variable", name);
  if ((name == "tools" || name == "documents") && !value.is_null() && !is_list_of_objects(value)) {
    fail<InvalidArgument>("{} must be a list of objects, not {}", name, value.excerpt());
  }
}

}  // namespace

jinja::Namespace chat_variables(const Chat& chat) {
  jinja::Namespace variables = {{"messages", read_messages(chat.messages_json)},
                                {"add_generation_prompt", chat.add_generation_prompt},
                                {"tools", {}},
                                {"documents", {}}};
  if (chat.variables_json.empty()) return variables;
  const Json given = parse_part(chat.variables_json, "the template's variables");
  if (!given.is_object()) {
    fail<InvalidArgument>("the template's variables must be an object, not {}", given.excerpt());
  }
  for (const auto& [name, value] : given.as_object()) {
    check_variable(name, value);
    variables[name] = jinja::Value::from_json(value);
  }
  return variables;
}

}  // namespace lockstep::text
