#pragma once

#include <memory>

#include "engine/requests/reply_setup.h"
#include "grammar/compiler.h"
#include "lockstep/info.h"
#include "text/chat/chat_template.h"
#include "text/chat/continuation.h"
#include "text/tokenizer/tokenizer.h"
#include "worker/peers/messages.h"

namespace lockstep::engine {

/// Turns requests into what a replica can run without further checks. Any thread may use it.
class Intake {
 public:
  using Adapter = worker::AdapterOrigin;

  Intake(const EngineOptions& options, const EnginePlan& plan,
         std::shared_ptr<const text::Tokenizer> tokenizer, std::vector<TokenId> eos_tokens);

  /// Leaves the id and a missing seed to the caller. Throws InvalidArgument. Here and below,
  /// `adapter` may be null.
  worker::Submit accept(Request request, const Adapter* adapter) const;
  /// See Engine::decoding_bytes().
  int64_t decoding_bytes(const Request& request) const;

  /// Throws InvalidArgument if the model has none.
  const text::Tokenizer& tokenizer() const;
  TokenizerInfo tokenizer_info() const;
  /// See Engine::tokenize_prompt().
  std::vector<TokenId> tokenize(std::string_view text, bool add_special_tokens,
                                bool will_be_truncated) const;
  /// With a placeholder for each image in it. None of them is loaded.
  std::string render(const Chat& chat, const Adapter* adapter) const;
  std::vector<TokenId> tokenize(const Chat& chat, const Adapter* adapter) const;
  void check_replay(const SamplingParams& params) const;
  void check_token(TokenId token, std::string_view place) const;

 private:
  std::optional<text::ReplyRules> replace_chat_by_tokens(Request& request,
                                                         const Adapter* adapter) const;
  text::ChatTemplate template_for(const Chat& chat, const Adapter* adapter) const;
  text::ChatPrompt render(text::Conversation conversation, const text::ChatTemplate& chat_template,
                          const Adapter* adapter) const;
  image::ImagePrompt prompt_of(Request& request) const;
  image::Access access_for(const Request& request) const;
  void check_takes(size_t images) const;
  void truncate(image::ImagePrompt& prompt, const SamplingParams& params) const;
  void check_output_size(int64_t prompt_length, const SamplingParams& params) const;
  [[noreturn]] void refuse_length(std::string_view tokens) const;
  void check_length(int64_t prompt_length, int64_t max_tokens) const;

  const EnginePlan& plan_;
  bool returns_routes_;
  LogprobsMode logprobs_mode_;
  int max_logprobs_;
  std::string without_tokenizer_;  // The error for what needs one.
  std::shared_ptr<const text::Tokenizer> tokenizer_;
  grammar::Compiler constraints_;
  text::ChatTemplate chat_template_;
  text::WallTime chat_time_;
  std::vector<TokenId> eos_tokens_;
  ReplySetup reply_setup_;
  image::Access image_access_;
  std::optional<image::Processor> image_processor_;
};

}  // namespace lockstep::engine
