#include "engine/requests/intake.h"

#include <algorithm>

#include "fields/request_fields.h"
#include "image/codecs/decode.h"
#include "image/fetch/source.h"
#include "text/tokenizer/tokenizer_config.h"

namespace lockstep::engine {
namespace {

// 1 GiB of them. A request that could exhaust the memory would take all the others with it.
constexpr double kMaxLogprobs = 1 << 27;
// A text is tokenized whole before it is cut, since a token may depend on what stands before it.
constexpr int64_t kMaxTokensToTruncate = 1 << 20;

/// In the order of a chat's image parts, of which each bare one takes the next of `given`. If the
/// counts differ, the prompt will fail for that.
std::vector<Image> merge_images(std::vector<std::optional<std::string>> named,
                                std::vector<Image> given) {
  std::vector<Image> images;
  auto next = given.begin();
  for (std::optional<std::string>& reference : named) {
    if (reference) {
      images.emplace_back(ImageReference{std::move(*reference)});
    } else if (next != given.end()) {
      images.push_back(std::move(*next++));
    }
  }
  std::move(next, given.end(), std::back_inserter(images));
  return images;
}

text::ChatTemplate unless_replaced(const text::ChatTemplate& standard, const std::string& given) {
  return given.empty() ? standard : standard.replaced_by(given);
}

std::string why_only_token_ids(const EngineOptions& options, const EnginePlan& plan) {
  constexpr std::string_view kEffect = "so it takes token ids only, and no stop strings";
  if (options.skip_tokenizer_init)
    return fmt::format("the engine has skip_tokenizer_init, {}", kEffect);
  return fmt::format("the model has no tokenizer.json, {}{}", kEffect,
                     text::advice_on_converting(plan.tokenizer_path));
}

}  // namespace

Intake::Intake(const EngineOptions& options, const EnginePlan& plan,
               std::shared_ptr<const text::Tokenizer> tokenizer, std::vector<TokenId> eos_tokens)
    : plan_(plan),
      returns_routes_(options.enable_return_routed_experts),
      logprobs_mode_(options.logprobs_mode),
      max_logprobs_(options.max_logprobs.value_or(-1)),
      without_tokenizer_(tokenizer ? "" : why_only_token_ids(options, plan)),
      tokenizer_(std::move(tokenizer)),
      constraints_(tokenizer_, plan.vocab_size),
      chat_template_(
          unless_replaced(text::ChatTemplate::load(plan.tokenizer_path), options.chat_template)),
      chat_time_(text::WallTime::parse(plan.chat_template_time)),
      eos_tokens_(std::move(eos_tokens)),
      reply_setup_(options),
      image_access_(options) {
  if (plan.takes_images) image_processor_ = image::Processor::load_if_present(plan.model_path);
}

worker::Submit Intake::accept(Request request, const Adapter* adapter) const {
  SamplingParams& params = request.params;
  if (adapter != nullptr && adapter->eos_token && !params.ignore_eos)
    params.stop_token_ids.push_back(*adapter->eos_token);
  params.validate();
  check_top_logprobs(params, max_logprobs_);
  std::optional<text::ReplyRules> reply = replace_chat_by_tokens(request, adapter);
  for (const TokenId token : params.stop_token_ids) check_token(token, "stop_token_ids");
  for (const auto& [token, bias] : params.logit_bias) check_token(token, "logit_bias");
  for (const TokenId token : params.logprob_token_ids) check_token(token, "logprob_token_ids");
  for (const TokenId token : params.allowed_token_ids) check_token(token, "allowed_token_ids");
  if (std::ssize(params.logprob_token_ids) > plan_.vocab_size)
    fail<InvalidArgument>("logprob_token_ids is longer than the vocabulary");
  if (request.logits_processor && !*request.logits_processor)
    fail<InvalidArgument>("the logits processor is empty");
  if (!params.stop.empty()) tokenizer();
  check_replay(params);

  auto [prompt, images] = prompt_of(request);
  check_length(std::ssize(prompt), params.max_tokens);
  check_output_size(std::ssize(prompt), params);
  for (const TokenId token : prompt) check_token(token, "the prompt");
  if (params.prompt_logprobs_start >= std::ssize(prompt)) {
    fail<InvalidArgument>("prompt_logprobs_start is {}, but the prompt has {} tokens",
                          params.prompt_logprobs_start, prompt.size());
  }
  auto filter = constraints_.compile(params);
  return {.prompt = std::move(prompt),
          .params = std::move(request.params),
          .stream = request.stream,
          .lora = std::move(request.lora),
          .images = std::move(images),
          .cache_salt = std::move(request.cache_salt),
          .lora_source = std::move(request.lora_source),
          .priority = request.priority,
          .reply = std::move(reply),
          .processor = std::move(request.logits_processor),
          .processor_argument = std::move(request.processor_argument),
          .filter = std::move(filter)};
}

// They are decoded one after the other, until one is refused.
int64_t Intake::decoding_bytes(const Request& request) const {
  if (!image_processor_) return 0;
  int64_t most = 0;
  try {
    std::vector<Image> images = request.images;
    if (const auto* chat = std::get_if<Chat>(&request.prompt))
      images = merge_images(text::read_conversation(*chat).images, std::move(images));
    for (Image& given : images) {
      const Image loaded = image::load(std::move(given), access_for(request));
      const auto* file = std::get_if<EncodedImage>(&loaded);
      most = std::max(most, file != nullptr ? image::decoding_bytes(file->bytes)
                                            : std::ssize(std::get<RgbImage>(loaded).pixels));
    }
  } catch (const InvalidArgument&) {
    return most;
  }
  return most;
}

image::Access Intake::access_for(const Request& request) const {
  return request.inline_images_only ? image::Access::inline_only() : image_access_;
}

const text::Tokenizer& Intake::tokenizer() const {
  if (!tokenizer_) throw InvalidArgument(without_tokenizer_);
  return *tokenizer_;
}

void Intake::check_replay(const SamplingParams& params) const {
  if (params.return_routed_experts && !returns_routes_)
    fail<InvalidArgument>(
        "return_routed_experts needs an engine with enable_return_routed_experts");
  if (params.return_sampling_mask && params.logprobs &&
      params.logprobs_mode.value_or(logprobs_mode_) != LogprobsMode::kProcessed) {
    fail<InvalidArgument>(
        "with return_sampling_mask, log-probabilities are those of the distribution that was drawn "
        "from; start the engine with logprobs_mode processed_logprobs");
  }
}

void Intake::check_token(TokenId token, std::string_view place) const {
  if (token >= 0 && token < plan_.vocab_size) return;
  fail<InvalidArgument>("the token id {} in {} is out of range; the vocabulary has the ids 0 to {}",
                        token, place, plan_.vocab_size - 1);
}

TokenizerInfo Intake::tokenizer_info() const {
  TokenizerInfo info = chat_template_.info();
  if (tokenizer_) info.stages_json = tokenizer_->stages_json();
  return info;
}

std::vector<TokenId> Intake::tokenize(std::string_view text, bool add_special_tokens,
                                      bool will_be_truncated) const {
  // Whoever is near the limit wants to know by how much to cut.
  const int64_t most_counted =
      std::max(int64_t{2} * plan_.max_model_len, will_be_truncated ? kMaxTokensToTruncate : 0);
  auto tokens = tokenizer().encode_prompt(text, add_special_tokens, most_counted);
  if (!tokens && will_be_truncated) {
    fail<InvalidArgument>(
        "the prompt has more than the {} tokens that truncate_prompt_tokens takes", most_counted);
  }
  if (!tokens) refuse_length(fmt::format("more than {}", most_counted));
  if (std::ssize(*tokens) > plan_.max_model_len && !will_be_truncated)
    refuse_length(std::to_string(tokens->size()));
  return std::move(*tokens);
}

image::ImagePrompt Intake::prompt_of(Request& request) const {
  std::vector<Image> images = std::move(request.images);
  check_takes(images.size());
  const auto* text = std::get_if<std::string>(&request.prompt);
  const bool will_be_truncated = request.params.truncate_prompt_tokens.has_value();
  image::ImagePrompt prompt{text != nullptr
                                ? tokenize(*text, /*add_special_tokens=*/true, will_be_truncated)
                                : std::get<std::vector<TokenId>>(std::move(request.prompt))};
  if (images.empty()) truncate(prompt, request.params);
  if (!image_processor_ || (!tokenizer_ && images.empty())) return prompt;
  prompt = image::place_images(std::move(prompt.tokens), std::move(images), access_for(request),
                               *image_processor_, tokenizer(), plan_.max_model_len);
  truncate(prompt, request.params);
  return prompt;
}

void Intake::truncate(image::ImagePrompt& prompt, const SamplingParams& params) const {
  if (!params.truncate_prompt_tokens) return;
  const int limit = plan_.max_model_len;
  const int fitting = limit - (params.max_tokens < limit ? params.max_tokens : 1);
  const int kept = *params.truncate_prompt_tokens < 0 ? fitting : *params.truncate_prompt_tokens;
  if (std::ssize(prompt.tokens) <= kept) return;
  if (!prompt.images.empty()) {
    fail<InvalidArgument>(
        "the prompt has {} tokens, and truncate_prompt_tokens cannot cut one with images to {}",
        prompt.tokens.size(), kept);
  }
  prompt.tokens = std::vector(prompt.tokens.end() - kept, prompt.tokens.end());
}

// The chat's own images join the others.
std::optional<text::ReplyRules> Intake::replace_chat_by_tokens(Request& request,
                                                               const Adapter* adapter) const {
  const auto* chat = std::get_if<Chat>(&request.prompt);
  if (chat == nullptr) return std::nullopt;
  text::Conversation conversation = text::read_conversation(*chat);
  check_takes(conversation.images.size());
  request.images = merge_images(std::exchange(conversation.images, {}), std::move(request.images));
  const text::ChatTemplate chat_template = template_for(*chat, adapter);
  // Without the messages, which rendering takes: only one that is continued matters to the reply.
  text::Conversation outline{.variables = conversation.variables,
                             .continued_field = conversation.continued_field};
  if (!outline.continued_field.empty()) outline.messages = {conversation.messages.back()};

  auto [tokens, text] = render(std::move(conversation), chat_template, adapter);
  const bool will_be_truncated = request.params.truncate_prompt_tokens.has_value();
  std::ranges::copy(tokenize(text, /*add_special_tokens=*/false, will_be_truncated),
                    std::back_inserter(tokens));
  auto rules = reply_setup_.prepare(*chat, outline, chat_template.source_for(outline), text,
                                    tokenizer(), request.params);
  request.params.validate();  // It may have gained a constraint.
  request.prompt = std::move(tokens);
  return rules;
}

text::ChatTemplate Intake::template_for(const Chat& chat, const Adapter* adapter) const {
  const bool has_own = adapter != nullptr && adapter->chat_template;
  return unless_replaced(has_own ? *adapter->chat_template : chat_template_, chat.chat_template);
}

text::ChatPrompt Intake::render(text::Conversation conversation,
                                const text::ChatTemplate& chat_template,
                                const Adapter* adapter) const {
  check_takes(conversation.images.size());
  const text::Render run = [&](text::Conversation given) {
    return chat_template.render(std::move(given), chat_time_);
  };
  if (conversation.prefix.empty()) return {.text = run(std::move(conversation))};
  for (const TokenId token : conversation.prefix) check_token(token, "the chat's prefix");
  std::vector<TokenId> ends = eos_tokens_;
  if (adapter != nullptr && adapter->eos_token) ends.push_back(*adapter->eos_token);
  return text::render_after_prefix(std::move(conversation), run, tokenizer(), ends);
}

std::string Intake::render(const Chat& chat, const Adapter* adapter) const {
  const auto [prefix, text] =
      render(text::read_conversation(chat), template_for(chat, adapter), adapter);
  return prefix.empty() ? text : tokenizer().decode(prefix, /*skip_special_tokens=*/false) + text;
}

std::vector<TokenId> Intake::tokenize(const Chat& chat, const Adapter* adapter) const {
  auto [tokens, text] = render(text::read_conversation(chat), template_for(chat, adapter), adapter);
  std::ranges::copy(tokenizer().encode(text, /*add_special_tokens=*/false),
                    std::back_inserter(tokens));
  return std::move(tokens);
}

void Intake::check_takes(size_t images) const {
  if (images == 0 || image_processor_) return;
  if (plan_.takes_images)
    fail<InvalidArgument>("the request has images, but the model has no preprocessor_config.json");
  if (plan_.architecture.ends_with("ForConditionalGeneration")) {
    fail<InvalidArgument>("the request has images, but only the text model of {} is supported",
                          plan_.architecture);
  }
  fail<InvalidArgument>("the request has images, but {} is a text model", plan_.architecture);
}

void Intake::check_output_size(int64_t prompt_length, const SamplingParams& params) const {
  const auto per_position = [&](std::optional<int> top) -> double {
    if (!top) return 0;
    return (*top < 0 ? plan_.vocab_size : std::min(*top, plan_.vocab_size)) +
           params.logprob_token_ids.size();
  };
  const int64_t new_tokens =
      std::min<int64_t>(params.max_tokens, plan_.max_model_len - prompt_length);
  // Without top-k, a mask that top-p or min-p cuts has no bound that is of any use.
  const bool is_bounded = params.top_k > 0 || (params.top_p == 1 && params.min_p == 0);
  const bool has_masks = params.return_sampling_mask && params.temperature > 0 && is_bounded;
  const double mask = has_masks ? per_position(params.top_k > 0 ? params.top_k : -1) : 0;
  const double count =
      (per_position(params.logprobs) + mask) * params.n * new_tokens +
      per_position(params.prompt_logprobs) * (prompt_length - params.prompt_logprobs_start);
  if (count > kMaxLogprobs) {
    fail<InvalidArgument>(
        "the request asks for up to {:.0f} log-probabilities; the limit is {:.0f}", count,
        kMaxLogprobs);
  }
}

void Intake::refuse_length(std::string_view tokens) const {
  fail<InvalidArgument>("the prompt has {} tokens; max_model_len is {}", tokens,
                        plan_.max_model_len);
}

void Intake::check_length(int64_t prompt_length, int64_t max_tokens) const {
  if (prompt_length == 0) fail<InvalidArgument>("the prompt is empty");
  if (prompt_length > plan_.max_model_len) refuse_length(std::to_string(prompt_length));
  // If a sample simply stopped once the KV cache was full, its output would depend on the free
  // memory. The last token needs no room, since nothing is computed from it.
  const int64_t longest = std::min<int64_t>(prompt_length + max_tokens, plan_.max_model_len);
  if (std::max(prompt_length, longest - 1) > plan_.kv_cache_tokens) {
    fail<InvalidArgument>(
        "the prompt has {} tokens and max_tokens is {}, but the KV cache holds {} "
        "(kv_cache_tokens)",
        prompt_length, max_tokens, plan_.kv_cache_tokens);
  }
}

}  // namespace lockstep::engine
