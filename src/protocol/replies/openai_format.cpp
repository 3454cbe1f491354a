#include "protocol/replies/openai_format.h"

#include <ctime>
#include <map>
#include <utility>

#include "fields/request_fields.h"
#include "protocol/replies/chat_message.h"
#include "protocol/replies/openai_logprobs.h"
#include "protocol/replies/text_offsets.h"

namespace lockstep::protocol {
namespace {

Json usage_json(const Usage& usage) {
  return Json::Object{
      {"prompt_tokens", usage.prompt_tokens},
      {"completion_tokens", usage.completion_tokens},
      {"total_tokens", usage.prompt_tokens + usage.completion_tokens},
      {"prompt_tokens_details", Json::Object{{"cached_tokens", usage.cached_tokens}}}};
}

// Each choice is printed at once: a tree of them all would take several times the text's memory.
std::string before_choices(const Json& envelope) {
  std::string text = envelope.dump();
  text.pop_back();
  return text + ",\"choices\":[";
}

constexpr const char* kAfterChoices = "]}";

std::string with_choices(const Json& envelope, const std::string& choices) {
  return before_choices(envelope) + choices + kAfterChoices;
}

/// A whole reply is made as a stream of one piece would be, so that the two cannot differ.
class OpenAiFormat final : public ReplyFormat {
 public:
  OpenAiFormat(OpenAiStyle style, const TokenNames& names)
      : style_(std::move(style)), names_(names), logprobs_(names, style_.tokens_as_ids) {}

  std::string whole_part(News news, const Usage& usage) override {
    keep_prompt(news);
    const std::string before = text_offsets_.empty() ? whole_start(usage) : ",";
    return before + choice(news.query, news.output.outputs.front(), /*is_stream=*/false).dump();
  }

  std::string whole_end() const override { return kAfterChoices; }

  std::vector<std::string> events(News news) override {
    keep_prompt(news);
    std::vector<std::string> events;
    for (const CompletionOutput& sample : news.output.outputs) {
      Json chunk = envelope(/*is_stream=*/true, sample.weight_version);
      if (style_.is_chat && text_offsets_.empty()) add_prompt(0, chunk);
      events.push_back(with_choices(chunk, choice(news.query, sample, true).dump()));
    }
    return events;
  }

  std::vector<std::string> last_events(const Usage& usage) override {
    if (!style_.include_usage) return {};
    Json chunk = envelope(/*is_stream=*/true, usage.weight_version);
    chunk.set("usage", usage_json(usage));
    return {with_choices(chunk, "")};
  }

  bool repeats_samples() const override { return false; }

  int64_t bytes() const override {
    int64_t sum = 0;
    for (const auto& text : style_.echoed_texts) sum += text ? std::ssize(*text) : 0;
    return sum;
  }

 private:
  struct ScoredPrompt {
    std::vector<TokenId> tokens;
    std::vector<PositionLogprobs> logprobs;
  };

  std::string whole_start(const Usage& usage) {
    Json reply = envelope(/*is_stream=*/false, usage.weight_version);
    reply.set("usage", usage_json(usage));
    if (style_.is_chat) add_prompt(0, reply);
    return before_choices(reply);
  }

  // It comes once, and each of its samples may need it later.
  void keep_prompt(News& news) {
    RequestOutput& output = news.output;
    if (output.prompt_token_ids.empty()) return;
    prompts_[news.query] = {std::move(output.prompt_token_ids), std::move(output.prompt_logprobs)};
  }

  Json envelope(bool is_stream, int64_t weight_version) const {
    const char* chat_object = is_stream ? "chat.completion.chunk" : "chat.completion";
    return Json::Object{{"id", style_.id},
                        {"object", style_.is_chat ? chat_object : "text_completion"},
                        {"created", created_},
                        {"model", style_.model},
                        {"weight_version", weight_version}};
  }

  Json choice(size_t query, const CompletionOutput& sample, bool is_stream) {
    const size_t index = query * style_.n + sample.index;
    const auto [offsets, is_first] =
        text_offsets_.try_emplace(index, names_, style_.skip_special_tokens);
    const bool echoes = style_.echo && is_first;
    Json choice = Json::Object{{"index", index}};
    if (style_.is_chat) {
      Json message = message_of(sample, is_stream);
      if (is_first) message.set("role", "assistant");
      choice.set(is_stream ? "delta" : "message", std::move(message));
    } else {
      choice.set("text", echoes ? prompt_text(query) + sample.text : sample.text);
      if (is_first) add_prompt(query, choice);
    }
    choice.set("logprobs", logprobs(query, echoes, sample, offsets->second));
    add_details(sample, choice);
    return choice;
  }

  Json message_of(const CompletionOutput& sample, bool is_stream) {
    if (!sample.message) return Json::Object{{"content", sample.text}};
    if (!is_stream) return message_json(*sample.message);
    size_t& calls = streamed_calls_[sample.index];
    return message_json(*sample.message,
                        std::exchange(calls, calls + sample.message->tool_calls.size()));
  }

  std::string prompt_text(size_t query) {
    const std::optional<std::string>& given = style_.echoed_texts[query];
    return given ? *given : names_.text(prompts_[query].tokens);
  }

  Json logprobs(size_t query, bool echoes, const CompletionOutput& sample, TextOffsets& offsets) {
    if (!style_.logprobs) return nullptr;
    std::vector<ScoredToken> scored;
    if (echoes) {
      const ScoredPrompt& prompt = prompts_[query];
      scored = scored_prompt(prompt.tokens, prompt.logprobs);
      offsets.add_prompt(prompt_text(query), prompt.tokens);
    }
    append_scored(sample, scored);
    if (style_.is_chat) return logprobs_.for_chat(scored);
    offsets.add_output(sample.token_ids);
    return logprobs_.for_completion(scored, offsets.take());
  }

  void add_prompt(size_t query, Json& to) {
    const ScoredPrompt& prompt = prompts_[query];
    if (style_.return_token_ids) to.set("prompt_token_ids", prompt.tokens);
    if (!style_.prompt_logprobs) return;
    to.set("prompt_logprobs", logprobs_.for_prompt(scored_prompt(prompt.tokens, prompt.logprobs)));
  }

  void add_details(const CompletionOutput& sample, Json& choice) const {
    choice.set("finish_reason", finish_reason_json(sample.finish_reason));
    choice.set("stop_reason", stop_reason_json(sample.stop_reason));
    choice.set("weight_version", sample.weight_version);
    if (sample.adapter_version != 0) choice.set("adapter_version", sample.adapter_version);
    if (sample.seed) choice.set("seed", *sample.seed);
    if (!sample.drawn_logprobs.empty()) choice.set("drawn_logprobs", sample.drawn_logprobs);
    if (!style_.return_token_ids) return;
    choice.set("token_ids", sample.token_ids);
    choice.set("token_weight_versions", sample.token_weight_versions);
    if (sample.adapter_version != 0)
      choice.set("token_adapter_versions", sample.token_adapter_versions);
  }

  const OpenAiStyle style_;
  const TokenNames& names_;
  const OpenAiLogprobs logprobs_;
  const int64_t created_ = std::time(nullptr);
  std::map<size_t, ScoredPrompt> prompts_;
  std::map<size_t, TextOffsets> text_offsets_;  // Of the choices that have begun.
  std::map<int, size_t> streamed_calls_;
};

}  // namespace

std::unique_ptr<ReplyFormat> openai_format(OpenAiStyle style, const TokenNames& names) {
  return std::make_unique<OpenAiFormat>(std::move(style), names);
}

}  // namespace lockstep::protocol
