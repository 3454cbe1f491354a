#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "lockstep/info.h"
#include "lockstep/request.h"

namespace lockstep::text {

/// A model's Jinja chat template, rendered as transformers' apply_chat_template renders it.
/// Copies are cheap, and any thread may use one.
class ChatTemplate {
 public:
  /// A template that is missing or broken is no error here: it fails only the calls of render().
  static ChatTemplate load(const std::filesystem::path& folder);

  /// The prompt, which holds its special tokens already: encode it without adding any. Throws
  /// InvalidArgument for bad messages and for a template that is missing, broken or refuses them.
  std::string render(const Chat& chat) const;
  TokenizerInfo info() const;

 private:
  struct State;

  std::shared_ptr<const State> state_;
};

}  // namespace lockstep::text
