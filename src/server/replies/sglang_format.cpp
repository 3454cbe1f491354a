#include "server/replies/sglang_format.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "base/request_fields.h"
#include "server/replies/scored_token.h"

namespace lockstep::server {
namespace {

Json finish_reason(const CompletionOutput& sample) {
  if (sample.finish_reason == FinishReason::kUnfinished) return nullptr;
  Json reason = Json::Object{{"type", finish_reason_json(sample.finish_reason)}};
  if (sample.finish_reason == FinishReason::kLength) reason.set("length", sample.token_ids.size());
  if (sample.finish_reason == FinishReason::kStop) {
    const Json matched = stop_reason_json(sample.stop_reason);
    reason.set("matched", matched.is_null() ? Json(sample.token_ids.back()) : matched);
  }
  return reason;
}

Json triple(Json logprob, TokenId token) { return Json::Array{std::move(logprob), token, nullptr}; }

Json triples(const std::vector<TokenLogprob>& entries) {
  Json::Array list;
  for (const auto& [token, logprob] : entries) list.push_back(triple(double{logprob}, token));
  return list;
}

void add_logprobs(std::string_view side, const SglangItem& item,
                  const std::vector<ScoredToken>& scored, Json& meta_info) {
  Json::Array chosen;
  Json::Array top;
  Json::Array listed;
  for (const auto& [token, at] : scored) {
    chosen.push_back(triple(at != nullptr ? Json(double{at->logprob}) : Json(), token));
    top.push_back(at != nullptr ? triples(at->top) : Json());
    listed.push_back(at != nullptr ? triples(at->listed) : Json());
  }
  meta_info.set(fmt::format("{}_token_logprobs", side), std::move(chosen));
  if (item.top_logprobs) meta_info.set(fmt::format("{}_top_logprobs", side), std::move(top));
  if (item.listed_logprobs)
    meta_info.set(fmt::format("{}_token_ids_logprobs", side), std::move(listed));
}

Json reply(const SglangItem& item, const News& all, const CompletionOutput& sample) {
  const std::span<const TokenId> prompt = all.output.prompt_token_ids;
  Json meta_info = Json::Object{{"id", sample_id(item.id, item.n, sample.index)},
                                {"finish_reason", finish_reason(sample)},
                                {"prompt_tokens", prompt.size()},
                                {"completion_tokens", sample.token_ids.size()},
                                {"cached_tokens", all.output.num_cached_tokens},
                                {"e2e_latency", all.seconds},
                                {"weight_version", sample.weight_version}};
  if (sample.adapter_version != 0) meta_info.set("adapter_version", sample.adapter_version);
  const std::vector<int64_t>& versions = sample.token_weight_versions;
  if (!versions.empty() && versions.front() != versions.back())
    meta_info.set("token_weight_versions", versions);
  if (item.logprobs) {
    const size_t last = std::max<size_t>(prompt.size(), 1) - 1;
    const size_t start = item.logprob_start < 0 ? last : std::min<size_t>(item.logprob_start, last);
    add_logprobs("input", item, scored_prompt(prompt.subspan(start), all.output.prompt_logprobs),
                 meta_info);
    std::vector<ScoredToken> output;
    append_scored(sample, output);
    add_logprobs("output", item, output, meta_info);
  }
  Json result = Json::Object{{"text", sample.text}, {"output_ids", sample.token_ids}};
  result.set("meta_info", std::move(meta_info));
  return result;
}

class SglangFormat final : public ReplyFormat {
 public:
  SglangFormat(std::vector<SglangItem> items, bool is_batch)
      : items_(std::move(items)),
        is_list_(is_batch || items_.front().n > 1),
        so_far_(items_.size()) {
    size_t samples = 0;
    for (const SglangItem& item : items_) {
      first_samples_.push_back(samples);
      samples += item.n;
    }
  }

  std::string whole(std::vector<News> all, const Usage& /*usage*/) override {
    std::vector<std::string> replies;
    for (const News& news : all) {
      for (const CompletionOutput& sample : news.output.outputs) {
        replies.push_back(reply(items_[news.query], news, sample).dump());
      }
    }
    return is_list_ ? fmt::format("[{}]", fmt::join(replies, ",")) : replies.front();
  }

  std::vector<std::string> events(News news) override {
    std::vector<int> changed(news.output.outputs.size());
    std::ranges::transform(news.output.outputs, changed.begin(), &CompletionOutput::index);
    News& all = so_far_[news.query];
    all.output.append(std::move(news.output));
    all.seconds = news.seconds;

    std::vector<std::string> events;
    for (const CompletionOutput& sample : all.output.outputs) {
      if (!std::ranges::binary_search(changed, sample.index)) continue;
      Json event = reply(items_[news.query], all, sample);
      if (is_list_) event.set("index", first_samples_[news.query] + sample.index);
      events.push_back(event.dump());
    }
    return events;
  }

  std::vector<std::string> last_events(const Usage& /*usage*/) override { return {}; }

 private:
  const std::vector<SglangItem> items_;
  const bool is_list_;
  std::vector<size_t> first_samples_;
  std::vector<News> so_far_;
};

}  // namespace

std::unique_ptr<ReplyFormat> sglang_format(std::vector<SglangItem> items, bool is_batch) {
  return std::make_unique<SglangFormat>(std::move(items), is_batch);
}

}  // namespace lockstep::server
