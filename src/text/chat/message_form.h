#pragma once

#include <cstdint>

#include "text/chat/conversation.h"
#include "text/reply/reply_rules.h"

namespace lockstep::text {

/// One way to spell messages for a template. Templates differ in what they read, and don't say.
struct MessageForm {
  enum class Content : uint8_t {
    kAsGiven,
    kString,  ///< Texts are joined by line breaks. A message with an image keeps its parts.
    kParts,
  };

  Content content = Content::kString;
  bool arguments_as_text = false;  ///< Of tool calls: JSON in a string, or the object itself.
};

/// In the order in which they are tried.
inline constexpr MessageForm kMessageForms[] = {
    {MessageForm::Content::kAsGiven, false}, {MessageForm::Content::kString, false},
    {MessageForm::Content::kParts, false},   {MessageForm::Content::kAsGiven, true},
    {MessageForm::Content::kString, true},   {MessageForm::Content::kParts, true}};

Conversation in_form(Conversation conversation, MessageForm form);

/// Its texts, joined by line breaks. Nothing if it has an image.
std::optional<std::string> content_as_text(Json message);

/// Writes a message's tool calls after its content, as the model would have.
void move_calls_into_content(CallFormat format, Json& message);

}  // namespace lockstep::text
