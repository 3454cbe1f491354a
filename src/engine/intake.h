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
  Intake(const EnginePlan& plan, std::shared_ptr<const text::Tokenizer> tokenizer);

  /// Leaves the id and a missing seed to the caller. Throws InvalidArgument.
  worker::Submit accept(Request request) const;

  /// Throws InvalidArgument if the model has none.
  const text::Tokenizer& tokenizer() const;
  TokenizerInfo tokenizer_info() const { return chat_template_.info(); }
  /// With a placeholder for each image in it. None of them is loaded.
  std::string render(Chat chat) const;
  void check_token(TokenId token, std::string_view place) const;

 private:
  image::ImagePrompt prompt_of(Prompt prompt, std::vector<Image> images) const;
  std::string render(Chat chat, std::vector<Image>& images) const;
  void check_takes(const std::vector<Image>& images) const;
  std::vector<TokenId> tokens_of(Prompt prompt, std::vector<Image>& images) const;
  void check_output_size(int64_t prompt_length, const SamplingParams& params) const;
  void check_length(int64_t prompt_length, int64_t max_tokens) const;

  const EnginePlan& plan_;
  std::shared_ptr<const text::Tokenizer> tokenizer_;
  text::ChatTemplate chat_template_;
  std::optional<image::Processor> image_processor_;
};

}  // namespace lockstep::engine
