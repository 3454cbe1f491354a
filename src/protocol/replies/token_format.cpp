#include "protocol/replies/token_format.h"

#include <utility>

#include "fields/request_fields.h"
#include "protocol/replies/openai_logprobs.h"

namespace lockstep::protocol {
namespace {

class TokenFormat final : public ReplyFormat {
 public:
  TokenFormat(TokenStyle style, const TokenNames& names)
      : style_(std::move(style)), logprobs_(names, /*tokens_as_ids=*/true) {}

  std::string whole_part(News news, const Usage& /*usage*/) override {
    const std::string before = std::exchange(has_begun_, true) ? "," : start(news.output);
    return before + choice(news.output.outputs.front()).dump();
  }

  std::string whole_end() const override { return "]}"; }

  std::vector<std::string> events(News news) override {
    return {start(news.output) + choice(news.output.outputs.front()).dump() + whole_end()};
  }

  std::vector<std::string> last_events(const Usage& /*usage*/) override { return {}; }
  bool repeats_samples() const override { return false; }
  int64_t bytes() const override { return 0; }

 private:
  // Up to the first choice.
  std::string start(const RequestOutput& output) const {
    Json reply = Json::Object{{"request_id", style_.id}};
    if (style_.prompt_logprobs && !output.prompt_token_ids.empty()) {
      const auto scored = scored_prompt(output.prompt_token_ids, output.prompt_logprobs);
      reply.set("prompt_logprobs", logprobs_.for_prompt(scored));
    }
    std::string text = reply.dump();
    text.pop_back();
    return text + R"(,"choices":[)";
  }

  Json choice(const CompletionOutput& sample) const {
    std::vector<ScoredToken> scored;
    append_scored(sample, scored);
    Json choice =
        Json::Object{{"index", sample.index},
                     {"token_ids", sample.token_ids},
                     {"logprobs", style_.logprobs ? OpenAiLogprobs::for_tokens(scored) : Json()},
                     {"sampling_mask", style_.sampling_mask ? Json(sample.sampling_mask) : Json()},
                     {"finish_reason", finish_reason_json(sample.finish_reason)},
                     {"stop_reason", stop_reason_json(sample.stop_reason)},
                     {"weight_version", sample.weight_version},
                     {"token_weight_versions", sample.token_weight_versions}};
    if (sample.seed) choice.set("seed", *sample.seed);
    if (!sample.drawn_logprobs.empty()) choice.set("drawn_logprobs", sample.drawn_logprobs);
    if (sample.adapter_version == 0) return choice;
    choice.set("adapter_version", sample.adapter_version);
    choice.set("token_adapter_versions", sample.token_adapter_versions);
    return choice;
  }

  const TokenStyle style_;
  const OpenAiLogprobs logprobs_;
  bool has_begun_ = false;
};

}  // namespace

std::unique_ptr<ReplyFormat> token_format(TokenStyle style, const TokenNames& names) {
  return std::make_unique<TokenFormat>(std::move(style), names);
}

}  // namespace lockstep::protocol
