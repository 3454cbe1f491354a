#include "cli/bench/model_cost.h"

#include <algorithm>

#include "base/json/json.h"

namespace lockstep::cli {

std::optional<ModelCost> ModelCost::of(const EnginePlan& plan, const EngineOptions& options) {
  const auto has_experts = [](const RankPlan& rank) { return rank.expert_bytes > 0; };
  if (std::ranges::any_of(plan.ranks, has_experts) || plan.takes_images ||
      plan.sliding_window > 0 || plan.recurrent_states > 0 || plan.quantization != "none" ||
      !options.hf_overrides.empty()) {
    return std::nullopt;
  }
  const Json config = read_model_json(plan.model_path + "/config.json").value();
  if (config.find("kv_lora_rank") != nullptr || config.find("text_config") != nullptr ||
      !config["quantization_config"].is_null())
    return std::nullopt;
  // From the config, since the plan's sizes hold a platform's padding and heads that ranks repeat.
  const auto number_or = [&](const char* key, double fallback) {
    return config[key].is_null() ? fallback : config[key].as_double();
  };
  const double hidden = config.at("hidden_size").as_double();
  const double heads = config.at("num_attention_heads").as_double();
  const double head_dims =
      config.at("num_hidden_layers").as_double() * number_or("head_dim", hidden / heads);
  const bool is_tied = config["tie_word_embeddings"] == Json(true);
  ModelCost cost;
  cost.element_bytes_ = plan.dtype == "float32" ? 4 : 2;
  cost.head_ = plan.vocab_size * hidden;
  cost.body_ = static_cast<double>(plan.parameters) - (is_tied ? 1 : 2) * cost.head_;
  cost.kv_bytes_ = 2 * cost.element_bytes_ * number_or("num_key_value_heads", heads) * head_dims;
  cost.query_width_ = heads * head_dims;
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
