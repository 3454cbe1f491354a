#include "sched/sampling_state.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

#include "base/range.h"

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

bool allows_nothing(std::span<const MaskWord> mask) {
  return std::ranges::all_of(mask, [](MaskWord word) { return word == 0; });
}

}  // namespace

SampleRow distribution_of(const SamplingParams& params) {
  return {.temperature = to_float(params.temperature),
          .min_p = to_float(params.min_p),
          .top_p = to_float(params.top_p),
          .top_k = params.top_k};
}

void SamplingState::start(std::span<const TokenId> prompt) {
  filter_ = OwnedFilter(first_filter_);
  for (const TokenId token : prompt) {
    history_ = hash_combine(history_, token);
    if (params_->repetition_penalty != 1) counts_.emplace(token, 0);
  }
}

void SamplingState::append(TokenId token) {
  history_ = hash_combine(history_, token);
  ++generated_;
  if (has_penalties(*params_)) ++counts_[token];
  if (filter_) filter_->append(token);
}

std::optional<int> SamplingState::first_scored() const {
  if (!params_->prompt_logprobs) return std::nullopt;
  return params_->prompt_logprobs_start;
}

bool SamplingState::needs_every_token() const { return has_penalties(*params_); }

SampleRow SamplingState::plan_draw(int source_row, StepPlan& plan, bool follows_slot) const {
  SampleRow row = plan_draft(source_row, plan, follows_slot);
  row.wants_drawn_logprob = params_->return_drawn_logprobs;
  if (params_->logprobs) ask_for_logprobs(*params_->logprobs, row, plan);
  if (params_->return_sampling_mask && row.temperature > 0) {
    // In this mode the list of the best tokens ends with the last that can be drawn.
    row.wants_logprobs = true;
    row.logprobs_mode = LogprobsMode::kProcessed;
    row.top_logprobs = row.top_k > 0 ? std::min(row.top_k, rules_->vocab_size) : rules_->vocab_size;
  }
  return row;
}

SampleRow SamplingState::plan_draft(int source_row, StepPlan& plan, bool follows_slot) const {
  SampleRow row = distribution_of(*params_);
  row.source_row = source_row;
  row.uniform = uniform_after(history_, seed_);
  row.first_adjustment = static_cast<int32_t>(plan.adjustments.size());
  row.logprobs_mode = params_->logprobs_mode.value_or(rules_->logprobs_mode);
  row.follows_slot = follows_slot;
  row.history = history_;
  row.seed = seed_;
  plan_adjustments(generated_ + (follows_slot ? 1 : 0), plan.adjustments);
  row.adjustments = static_cast<int32_t>(plan.adjustments.size()) - row.first_adjustment;
  if (filter_) plan_mask(row, plan);
  return row;
}

void SamplingState::plan_mask(SampleRow& row, StepPlan& plan) const {
  row.mask_words = static_cast<int32_t>(ceil_div(rules_->vocab_size, kMaskWordBits));
  row.first_mask_word = std::exchange(plan.mask_words, plan.mask_words + row.mask_words);
  if (plan.defers_masks) return;
  plan.masks.resize(plan.mask_words);
  write_mask(std::span(plan.masks).last(row.mask_words));
}

template <typename Visit>
void SamplingState::for_each_stop_token(const Visit& visit) const {
  for (const TokenId token : rules_->eos_token_ids) visit(token);
  for (const TokenId token : params_->stop_token_ids) visit(token);
}

// Under a grammar, a sample stops exactly where its text is whole. min_tokens puts that off only
// while something else may follow.
void SamplingState::write_mask(std::span<MaskWord> mask) const {
  if (!filter_) return;
  const bool is_whole = filter_->write_mask(mask);
  if (!params_->structured_outputs.is_set()) return;
  for_each_stop_token([&](TokenId token) { ban_token(mask, token); });
  if (is_whole && (generated_ >= params_->min_tokens || allows_nothing(mask)))
    for_each_stop_token([&](TokenId token) { allow_token(mask, token); });
}

std::optional<std::string> SamplingState::dead_end() const {
  if (!filter_) return std::nullopt;
  std::vector<MaskWord> mask(ceil_div(rules_->vocab_size, kMaskWordBits));
  write_mask(mask);
  if (!allows_nothing(mask)) return std::nullopt;
  const std::string error = filter_->error();
  return "the output has reached a dead end after " + std::to_string(generated_) +
         " tokens: " + (error.empty() ? "its constraints together allow no token" : error);
}

SampleRow SamplingState::plan_score(int source_row, TokenId token, StepPlan& plan) const {
  SampleRow row{.source_row = source_row, .scored = token};
  ask_for_logprobs(*params_->prompt_logprobs, row, plan);
  return row;
}

void SamplingState::ask_for_logprobs(int top, SampleRow& row, StepPlan& plan) const {
  row.wants_logprobs = true;
  row.top_logprobs = top < 0 ? rules_->vocab_size : std::min(top, rules_->vocab_size);
  row.first_listed_token = static_cast<int32_t>(plan.listed_tokens.size());
  row.listed_tokens = static_cast<int32_t>(params_->logprob_token_ids.size());
  std::ranges::copy(params_->logprob_token_ids, std::back_inserter(plan.listed_tokens));
}

void SamplingState::plan_adjustments(int generated, std::vector<LogitAdjustment>& out) const {
  std::map<TokenId, double> biases = params_->logit_bias;
  if (generated < params_->min_tokens && !params_->structured_outputs.is_set())
    for_each_stop_token([&](TokenId token) { biases[token] = -HUGE_VAL; });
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
