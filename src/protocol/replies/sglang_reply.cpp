#include "protocol/replies/sglang_reply.h"

#include <boost/archive/iterators/base64_from_binary.hpp>
#include <boost/archive/iterators/transform_width.hpp>
#include <fmt/core.h>

#include <algorithm>
#include <span>

#include "fields/request_fields.h"
#include "protocol/replies/scored_token.h"

namespace lockstep::protocol {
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

// As SGLang sends them: the bytes of little-endian int32, in base64.
std::string packed(const std::vector<int32_t>& ids) {
  namespace iterators = boost::archive::iterators;
  using Base64 = iterators::base64_from_binary<iterators::transform_width<const char*, 6, 8>>;
  const auto* bytes = reinterpret_cast<const char*>(ids.data());
  std::string text{Base64(bytes), Base64(bytes + ids.size() * sizeof(int32_t))};
  return text.append(-text.size() % 4, '=');
}

Json nested(const std::vector<std::vector<TokenId>>& lists) {
  return Json::Array(lists.begin(), lists.end());
}

// As slime reads them: all masks in a row, and where each begins and the last ends.
void add_top_p_tokens(const std::vector<std::vector<TokenId>>& masks, Json& meta_info) {
  std::vector<int32_t> ids;
  std::vector<int32_t> offsets{0};
  for (const std::vector<TokenId>& mask : masks) {
    ids.insert(ids.end(), mask.begin(), mask.end());
    offsets.push_back(static_cast<int32_t>(ids.size()));
  }
  meta_info.set("top_p_token_ids", packed(ids));
  meta_info.set("top_p_token_offsets", packed(offsets));
}

Json labelled(int64_t version, const VersionLabel& label) {
  return label ? label(version) : Json(version);
}

void add_if_mixed(const char* key, const std::vector<int64_t>& versions, const VersionLabel& label,
                  Json& meta_info) {
  if (versions.empty() || versions.front() == versions.back()) return;
  Json::Array labels;
  for (const int64_t version : versions) labels.push_back(labelled(version, label));
  meta_info.set(key, std::move(labels));
}

}  // namespace

Json sglang_reply(const SglangItem& item, const RequestOutput& output,
                  const CompletionOutput& sample, double seconds, const VersionLabel& label) {
  const std::span<const TokenId> prompt = output.prompt_token_ids;
  Json meta_info = Json::Object{{"id", sample_id(item.id, item.n, sample.index)},
                                {"finish_reason", finish_reason(sample)},
                                {"prompt_tokens", prompt.size()},
                                {"completion_tokens", sample.token_ids.size()},
                                {"cached_tokens", output.num_cached_tokens},
                                {"e2e_latency", seconds},
                                {"weight_version", labelled(sample.weight_version, label)}};
  if (sample.adapter_version != 0) meta_info.set("adapter_version", sample.adapter_version);
  add_if_mixed("token_weight_versions", sample.token_weight_versions, label, meta_info);
  add_if_mixed("token_adapter_versions", sample.token_adapter_versions, {}, meta_info);
  // slime cannot decode the empty array of a sample that was aborted before it ran.
  const bool has_run = !sample.token_ids.empty() || sample.finish_reason != FinishReason::kAbort;
  if (item.routed_experts)
    meta_info.set("routed_experts", has_run ? Json(packed(sample.routed_experts.ids)) : Json());
  if (item.top_p_tokens) add_top_p_tokens(sample.sampling_mask, meta_info);
  if (item.sampling_mask) meta_info.set("output_token_sampling_mask", nested(sample.sampling_mask));
  if (!sample.drawn_logprobs.empty()) meta_info.set("drawn_logprobs", sample.drawn_logprobs);
  if (item.input_logprobs) {
    const size_t last = std::max<size_t>(prompt.size(), 1) - 1;
    const size_t start = item.logprob_start < 0 ? last : std::min<size_t>(item.logprob_start, last);
    add_logprobs("input", item, scored_prompt(prompt.subspan(start), output.prompt_logprobs),
                 meta_info);
  }
  if (item.output_logprobs) {
    std::vector<ScoredToken> drawn;
    append_scored(sample, drawn);
    add_logprobs("output", item, drawn, meta_info);
  }
  Json result = Json::Object{{"text", sample.text}, {"output_ids", sample.token_ids}};
  result.set("meta_info", std::move(meta_info));
  return result;
}

}  // namespace lockstep::protocol
