#include "cli/model_cost.h"

#include <algorithm>
#include <span>

#include "base/json.h"

namespace lockstep::cli {

std::optional<ModelCost> ModelCost::of(const EnginePlan& plan, const EngineOptions& options) {
  const auto has_experts = [](const RankPlan& rank) { return rank.expert_bytes > 0; };
  if (std::ranges::any_of(plan.ranks, has_experts) || plan.takes_images ||
      options.quantization != Quantization::kNone) {
    return std::nullopt;
  }
  const Json config = read_model_json(plan.model_path + "/config.json").value();
  const bool is_tied = config["tie_word_embeddings"] == Json(true);
  ModelCost cost;
  cost.element_bytes_ = plan.dtype == "float32" ? 4 : 2;
  cost.head_ = plan.vocab_size * config.at("hidden_size").as_double();
  cost.body_ = static_cast<double>(plan.parameters) - (is_tied ? 1 : 2) * cost.head_;
  for (const RankPlan& rank : std::span(plan.ranks).first(options.tensor_parallel_size)) {
    if (rank.kv_heads == 0) continue;
    const auto bytes = static_cast<double>(rank.kv_bytes_per_token);
    cost.kv_bytes_ += bytes;
    cost.query_width_ += bytes / (2 * cost.element_bytes_) / rank.kv_heads * rank.query_heads;
  }
  return cost;
}

double ModelCost::best_rate(const Workload& work, const Roofline& limits) const {
  const auto pass = [&](double rows, double outputs, double context, double cached) {
    const double flops = 2 * (rows * body_ + outputs * head_) + 4 * rows * context * query_width_;
    const double bytes = step_bytes() + cached * kv_bytes_;
    return std::max(flops / limits.flops, bytes / limits.bytes_per_second);
  };
  const double prompt_rows = work.prompts * work.prompt_tokens;
  const double streams = work.prompts * work.samples;
  const double prefill = pass(prompt_rows, work.prompts, work.prompt_tokens / 2.0, 0);
  double decoding = 0;
  for (int i = 1; i < work.new_tokens; ++i)
    decoding += pass(streams, streams, work.prompt_tokens + i, prompt_rows + streams * i);
  switch (work.measure) {
    case Measure::kPromptTokens: return prompt_rows / (prefill + decoding);
    case Measure::kNewTokens: return streams * work.new_tokens / (prefill + decoding);
    case Measure::kDecoding: break;
  }
  return streams * (work.new_tokens - 1) / decoding;
}

}  // namespace lockstep::cli
