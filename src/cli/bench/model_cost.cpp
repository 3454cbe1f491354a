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
  const double kv_element_bytes = plan.kv_cache_dtype == "fp8" ? 1 : cost.element_bytes_;
  cost.kv_bytes_ = 2 * kv_element_bytes * number_or("num_key_value_heads", heads) * head_dims;
  cost.query_width_ = heads * head_dims;
  return cost;
}

ModelCost::Step ModelCost::prefill_step(const Workload& work, int turn) {
  const double prompts = work.prompts;
  const double system = work.system_tokens;
  // A later turn also computes the last token that the turn before it drew.
  const double rows = work.prompt_tokens + (turn > 0 ? 1 : 0);
  const double own = turn > 0 ? turn * (work.prompt_tokens + work.new_tokens) - 1 : 0;
  Step step{.rows = prompts * rows,
            .outputs = prompts,
            .pairs = prompts * rows * (system + own + rows / 2),
            .cached = system + prompts * own};
  if (turn == 0) {
    step.rows += system;
    step.pairs += system * system / 2;
    step.cached = 0;
  }
  return step;
}

std::vector<ModelCost::Step> ModelCost::decode_steps(const Workload& work, int turn) {
  const std::vector<int> lengths = work.lengths();
  const double prompt = work.prompt_tokens + turn * (work.prompt_tokens + work.new_tokens);
  std::vector<Step> steps;
  for (int drawn = 1; drawn < work.new_tokens; ++drawn) {
    Step step{.cached = static_cast<double>(work.system_tokens)};
    for (auto first = lengths.begin(); first != lengths.end(); first += work.samples) {
      const double running =
          std::count_if(first, first + work.samples, [&](int length) { return length > drawn; });
      step.rows += running;
      if (running > 0) step.cached += prompt + running * drawn;
    }
    step.outputs = step.rows;
    step.pairs = step.rows * (work.system_tokens + prompt + drawn);
    steps.push_back(step);
  }
  return steps;
}

double ModelCost::least_seconds(const Workload& work, const Roofline& limits) const {
  const auto seconds_of = [&](const Step& step) {
    const double flops =
        2 * (step.rows * body_ + step.outputs * head_) + 4 * step.pairs * query_width_;
    const double bytes = step_bytes() + step.cached * kv_bytes_;
    return std::max(flops / limits.flops, bytes / limits.bytes_per_second);
  };
  double seconds = 0;
  for (int turn = 0; turn < work.turns; ++turn) {
    if (work.measure != Measure::kDecoding) seconds += seconds_of(prefill_step(work, turn));
    for (const Step& step : decode_steps(work, turn)) seconds += seconds_of(step);
  }
  return seconds;
}

}  // namespace lockstep::cli
