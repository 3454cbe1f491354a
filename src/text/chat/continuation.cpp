#include "text/chat/continuation.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "text/jinja/strings.h"
#include "text/reply/harmony.h"

namespace lockstep::text {
namespace {

// Whether its last space survives tells whether the template trims the text.
constexpr std::string_view kContinueTag = "CONTINUE_FINAL_MESSAGE_TAG ";

/// Adds the tag to the field's last text, and returns that text.
std::string tag_final_text(Json& message, const std::string& field) {
  const Json value = message[field];
  if (value.is_string()) {
    for (const char* name : kReasoningFields) {
      if (std::ranges::count(kReasoningFields, field) > 0 && message[name] == value)
        message.set(name, value.as_string() + std::string(kContinueTag));
    }
    message.set(field, value.as_string() + std::string(kContinueTag));
    return value.as_string();
  }
  Json::Array parts = field == "content" && value.is_array() ? value.as_array() : Json::Array{};
  for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
    if ((*part)["type"] != "text") continue;
    std::string text = (*part)["text"].as_string();
    part->set("text", text + std::string(kContinueTag));
    message.set(field, std::move(parts));
    return text;
  }
  fail<InvalidArgument>("continue_final_message is set, but the final message has no text in {}",
                        Json(field).excerpt());
}

// The prefix stands for all that the turn said, so the twin keeps only its shape, and the marker.
// A call keeps its name, which some templates repeat before its result.
void mark_end_of_turn(Json& message, const std::string& marker) {
  if (message["tool_calls"].is_null()) return message.set("content", marker);
  Json::Array calls = message["tool_calls"].as_array();
  calls.back() = with_function_member(calls.back(), "arguments", Json::Object{{"value", marker}});
  message.set("tool_calls", std::move(calls));
  message.set("content", "");
}

std::string text_after(const std::string& prompt, const std::string& marker) {
  const size_t at = prompt.find(marker);
  if (at == std::string::npos)
    fail<InvalidArgument>("the chat template does not show the turn that the token ids end with");
  return prompt.substr(at + marker.size());
}

// It holds none of the users' text, in which an EOS might be spelled out.
std::string text_between_turns(Conversation twin, const Render& render, const std::string& marker) {
  twin.continued_field.clear();
  twin.messages.resize(std::min(twin.messages.size(), twin.prefix_messages + 1));
  const std::string next = "0" + marker + "0";
  if (twin.messages.size() > twin.prefix_messages) twin.messages.back().set("content", next);
  const std::string rest = text_after(render(std::move(twin)), marker);
  return rest.substr(0, rest.find(next));
}

std::string text_after_last_turn(Conversation twin, const Render& render,
                                 const std::string& marker) {
  twin.continued_field.clear();
  twin.add_generation_prompt = false;
  twin.messages.resize(twin.prefix_messages);
  return text_after(render(std::move(twin)), marker);
}

struct TurnEnd {
  TokenId token = 0;
  size_t begin = 0;
  size_t end = 0;
};

std::optional<TurnEnd> first_of(std::span<const TokenId> tokens, std::string_view text,
                                const Tokenizer& tokenizer) {
  std::optional<TurnEnd> first;
  for (const TokenId token : tokens) {
    const std::string spelling = tokenizer.bytes_of(token);
    const size_t at = spelling.empty() ? std::string::npos : text.find(spelling);
    if (at != std::string::npos && (!first || at < first->begin))
      first = {token, at, at + spelling.size()};
  }
  return first;
}

}  // namespace

std::string render_to_continue(Conversation conversation, const Render& render) {
  const std::string field = std::exchange(conversation.continued_field, {});
  const std::string text = tag_final_text(conversation.messages.back(), field);
  std::string prompt = render(std::move(conversation));
  const size_t at = prompt.rfind(jinja::strings::rstrip(kContinueTag));
  if (at == std::string::npos || prompt.find(jinja::strings::strip(text)) == std::string::npos) {
    fail<InvalidArgument>(
        "continue_final_message is set, but the chat template does not show all of the final "
        "message's {}",
        field);
  }
  const bool is_trimmed = !std::string_view(prompt).substr(at).starts_with(kContinueTag);
  prompt.resize(at);
  if (is_trimmed) prompt.resize(jinja::strings::rstrip(prompt).size());
  return prompt;
}

ChatPrompt render_after_prefix(Conversation conversation, const Render& render,
                               const Tokenizer& tokenizer, std::span<const TokenId> eos_tokens) {
  ChatPrompt prompt{std::exchange(conversation.prefix, {})};
  // No message can hold the hash of them all.
  const std::string marker =
      fmt::format("{:020}", hash_bytes(Json(conversation.messages).dump()).low);
  Json& turn = conversation.messages.at(conversation.prefix_messages - 1);
  const bool has_calls = !turn["tool_calls"].is_null();
  mark_end_of_turn(turn, marker);
  const std::string between = text_between_turns(conversation, render, marker);
  prompt.text = text_after(render(conversation), marker);

  // A special token at which the sample stopped ends a turn too, though no config may list it.
  const TokenId last = prompt.prefix.back();
  std::vector<TokenId> ends(eos_tokens.begin(), eos_tokens.end());
  if (const auto call = harmony::call_token(tokenizer)) ends.push_back(*call);
  if (!tokenizer.spelling(last, /*skip_special_tokens=*/true) &&
      !first_of(ends, between, tokenizer))
    ends.push_back(last);
  const std::optional<TurnEnd> end = first_of(ends, between, tokenizer);
  if (!end && !has_calls) return prompt;
  if (!end || !prompt.text.starts_with(std::string_view(between).substr(0, end->end))) {
    fail<InvalidArgument>(
        "cannot go on from token ids, since the chat template ends the assistant's turn with none "
        "of the model's end-of-sequence tokens");
  }
  // The text keeps that token where it can, since SentencePiece treats a text's start otherwise.
  const bool has_ended = std::ranges::count(ends, last) > 0;
  const bool stays = has_ended && last == end->token &&
                     tokenizer.encode(tokenizer.bytes_of(last), false) == std::vector{last};
  if (stays) prompt.prefix.pop_back();
  // GLM has no end of a turn. It stops at the next turn's role, which no other token can stand for.
  const auto is_next_role = [&] {
    return !first_of(ends, text_after_last_turn(std::move(conversation), render, marker),
                     tokenizer);
  };
  const bool is_replaced = has_ended && !stays && (last == end->token || !is_next_role());
  prompt.text.erase(0, is_replaced ? end->end : end->begin);
  return prompt;
}

}  // namespace lockstep::text
