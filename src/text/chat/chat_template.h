#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "lockstep/info.h"
#include "text/chat/conversation.h"
#include "text/chat/wall_time.h"

namespace lockstep::text {

/// A model's Jinja chat template, rendered as transformers' apply_chat_template renders it.
/// Copies are cheap, and any thread may use one.
class ChatTemplate {
 public:
  /// A template that is missing or broken is no error here: it fails only the calls of render().
  static ChatTemplate load(const std::filesystem::path& folder);
  /// Another template for the same model. `given` is as in read_template().
  ChatTemplate replaced_by(const std::string& given) const;

  /// The prompt, which holds its special tokens already: encode it without adding any. Throws
  /// InvalidArgument if the template is missing or broken, refuses the conversation, or would leave
  /// out any of its texts, tool calls, tools or documents. It ignores the conversation's prefix.
  std::string render(Conversation conversation, const WallTime& time) const;
  /// Of the template that renders this conversation.
  const std::string& source_for(const Conversation& conversation) const;
  TokenizerInfo info() const;

 private:
  struct State;

  explicit ChatTemplate(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

/// The text of a template that a user gives, as that text or as the name of a file. Throws
/// InvalidArgument if it cannot be read or parsed.
std::string read_template(const std::string& given);

}  // namespace lockstep::text
