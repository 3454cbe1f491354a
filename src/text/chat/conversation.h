#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json/json.h"
#include "lockstep/request.h"

namespace lockstep::text {

/// A chat in the one spelling that the rest of the engine knows, whichever front end it came from.
struct Conversation {
  /// Each has a role and no null field. Its content is a string, or a list of parts that are
  /// {"type": "text", "text": ...} or {"type": "image"}. Only an assistant's may be absent.
  Json::Array messages;
  /// What each image part names, in their order. Nothing for a part that names no image.
  std::vector<std::optional<std::string>> images;
  Json variables = Json::Object{};
  bool add_generation_prompt = true;
  std::string continued_field;
  /// If there are any, these tokens stand for the first `prefix_messages` messages.
  std::vector<TokenId> prefix;
  size_t prefix_messages = 0;
};

/// The names under which a message may carry its reasoning.
inline constexpr const char* kReasoningFields[] = {"reasoning_content", "thinking", "reasoning"};

/// Takes the spellings of OpenAI, transformers and vLLM. Throws InvalidArgument, which names the
/// message or variable that is wrong.
Conversation read_conversation(const Chat& chat);

Json text_part(std::string text);

/// The object that has the name of a tool or a tool call. OpenAI wraps it, and others don't.
const Json& function_of(const Json& tool);
/// The tool or call, with one member of that object replaced.
Json with_function_member(Json tool, std::string_view key, Json value);

}  // namespace lockstep::text
