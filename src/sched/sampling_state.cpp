#include "sched/sampling_state.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace lockstep::sched {
namespace {

// Keeps a tiny or huge parameter from rounding to zero or infinity, which mean something else.
float to_float(double value) {
  if (value == 0) return 0;
  return static_cast<float>(
      std::copysign(std::clamp<double>(std::abs(value), FLT_MIN, FLT_MAX), value));
}

bool has_penalties(const SamplingParams& params) {
  return params.repetition_penalty != 1 || params.presence_penalty != 0 ||
         params.frequency_penalty != 0;
}

}  // namespace

void SamplingState::start(std::span<const TokenId> prompt) {
  for (const TokenId token : prompt) {
    history_ = hash_combine(history_, token);
    if (params_->repetition_penalty != 1) counts_.emplace(token, 0);
  }
}

void SamplingState::append(TokenId token) {
  history_ = hash_combine(history_, token);
  ++generated_;
  if (has_penalties(*params_)) ++counts_[token];
}

void SamplingState::plan_draw(int source_row, StepPlan& plan) const {
  const size_t first_adjustment = plan.adjustments.size();
  plan_adjustments(plan.adjustments);
  const uint64_t random_bits = hash_combine(history_, mix_bits(seed_));
  plan.samples.push_back(
      {.source_row = source_row,
       .temperature = to_float(params_->temperature),
       .min_p = to_float(params_->min_p),
       .top_p = to_float(params_->top_p),
       .top_k = params_->top_k,
       .uniform = static_cast<double>(random_bits >> 11) * 0x1p-53,
       .first_adjustment = static_cast<int32_t>(first_adjustment),
       .adjustments = static_cast<int32_t>(plan.adjustments.size() - first_adjustment),
       .wants_logprobs = params_->logprobs.has_value(),
       .logprobs_mode = rules_->logprobs_mode,
       .top_logprobs = top_count(params_->logprobs.value_or(0))});
}

void SamplingState::plan_score(int source_row, TokenId token, StepPlan& plan) const {
  plan.samples.push_back({.source_row = source_row,
                          .scored = token,
                          .wants_logprobs = true,
                          .top_logprobs = top_count(*params_->prompt_logprobs)});
}

int SamplingState::top_count(int asked) const {
  return asked < 0 ? rules_->vocab_size : std::min(asked, rules_->vocab_size);
}

void SamplingState::plan_adjustments(std::vector<LogitAdjustment>& out) const {
  std::map<TokenId, double> biases = params_->logit_bias;
  if (generated_ < params_->min_tokens) {
    for (const TokenId token : rules_->eos_token_ids) biases[token] = -HUGE_VAL;
    for (const TokenId token : params_->stop_token_ids) biases[token] = -HUGE_VAL;
  }
  for (const auto& [token, count] : counts_) {
    const auto bias = biases.extract(token);
    const double presence = count > 0 ? params_->presence_penalty : 0;
    out.push_back({.token = token,
                   .bias = bias ? static_cast<float>(bias.mapped()) : 0,
                   .repetition = to_float(params_->repetition_penalty),
                   .penalty = to_float(presence + count * params_->frequency_penalty)});
  }
  for (const auto& [token, bias] : biases) out.push_back({token, static_cast<float>(bias)});
}

}  // namespace lockstep::sched
