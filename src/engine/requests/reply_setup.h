#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/chat/conversation.h"
#include "text/reply/reply_rules.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep::engine {

/// Decides how a chat's output is taken apart, and what it is constrained to.
class ReplySetup {
 public:
  explicit ReplySetup(const EngineOptions& options);

  /// Nothing if the output is only text. `prompt_end` is the text that the prompt ends with. It may
  /// add a constraint or a stop token to `params`, and throws InvalidArgument for a tool_choice
  /// that cannot be met.
  std::optional<text::ReplyRules> prepare(const Chat& chat, const text::Conversation& conversation,
                                          std::string_view chat_template,
                                          std::string_view prompt_end,
                                          const text::Tokenizer& tokenizer,
                                          SamplingParams& params) const;

 private:
  std::optional<text::CallFormat> call_format(ToolChoice choice, bool is_harmony,
                                              std::string_view chat_template) const;

  std::string call_parser_;
  std::string reasoning_parser_;
  bool allows_auto_;
};

}  // namespace lockstep::engine
