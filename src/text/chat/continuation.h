#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "text/chat/conversation.h"
#include "text/tokenizer/tokenizer.h"

/// Prompts that go on from a given text, or from given tokens.
namespace lockstep::text {

using Render = std::function<std::string(Conversation)>;

/// The prompt up to the end of the final message's `continued_field`, as transformers cuts it.
/// `render` gets a conversation without one. Throws InvalidArgument if the template does not show
/// it.
std::string render_to_continue(Conversation conversation, const Render& render);

/// Tokens that stay as they are, and then a text that is still to be tokenized.
struct ChatPrompt {
  std::vector<TokenId> prefix;
  std::string text;
};

/// The conversation's prefix, and what the template writes after the turn that the prefix ends
/// with. If that turn was cut short, the text begins with the template's end of a turn, which is
/// one of `eos_tokens`. Throws InvalidArgument.
ChatPrompt render_after_prefix(Conversation conversation, const Render& render,
                               const Tokenizer& tokenizer, std::span<const TokenId> eos_tokens);

}  // namespace lockstep::text
