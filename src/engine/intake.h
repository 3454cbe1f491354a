#pragma once

#include <memory>

#include "lockstep/info.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"
#include "worker/messages.h"

namespace lockstep::engine {

/// Turns requests into what a replica can run without further checks. Any thread may use it.
class Intake {
 public:
  Intake(const EnginePlan& plan, std::shared_ptr<const text::Tokenizer> tokenizer)
      : plan_(plan),
        tokenizer_(std::move(tokenizer)),
        chat_template_(text::ChatTemplate::load(plan.model_path)) {}

  /// Leaves the id and a missing seed to the caller. Throws InvalidArgument.
  worker::Submit accept(Request request) const;

  /// Throws InvalidArgument if the model has none.
  const text::Tokenizer& tokenizer() const;
  const text::ChatTemplate& chat_template() const { return chat_template_; }
  void check_token(TokenId token, std::string_view place) const;

 private:
  std::vector<TokenId> tokens_of(Prompt prompt) const;
  void check_output_size(int64_t prompt_length, const SamplingParams& params) const;
  void check_length(int64_t prompt_length, int64_t max_tokens) const;

  const EnginePlan& plan_;
  std::shared_ptr<const text::Tokenizer> tokenizer_;
  text::ChatTemplate chat_template_;
};

}  // namespace lockstep::engine
