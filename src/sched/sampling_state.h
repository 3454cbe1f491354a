#pragma once

#include <map>
#include <span>

#include "sched/step_plan.h"
#include "sched/token_filter.h"

namespace lockstep::sched {

/// A row with the temperature and the truncation of these parameters.
SampleRow distribution_of(const SamplingParams& params);

/// What of the model and the engine's options matters to sampling.
struct SamplingRules {
  int vocab_size = 0;
  std::vector<TokenId> eos_token_ids;
  LogprobsMode logprobs_mode = LogprobsMode::kRaw;
};

/// What one sample's next draw depends on, apart from the logits. Its random number is a function
/// of the seed and all tokens so far, so neither scheduling nor an abort and resubmit changes it.
class SamplingState {
 public:
  /// The rules and the parameters must outlive this.
  SamplingState(const SamplingRules& rules, const SamplingParams& params, int64_t seed)
      : rules_(&rules), params_(&params), seed_(seed) {}

  /// From start() on, it draws under its own copy of this filter, which must last until then.
  void use_filter(const TokenFilter* filter) { first_filter_ = filter; }
  void start(std::span<const TokenId> prompt);
  void append(TokenId token);
  /// Frees the filter of a sample that has ended.
  void end() { filter_ = {}; }

  /// A greedy sample has none.
  std::optional<int64_t> seed() const {
    return params_->temperature > 0 ? std::optional(seed_) : std::nullopt;
  }
  /// The position from which the prompt is scored, if it is.
  std::optional<int> first_scored() const;
  /// Whether a draw can be planned only once all earlier tokens have been appended.
  bool needs_every_token() const;
  /// The row that draws the next token. Adds what it refers to to the plan. With `follows_slot` it
  /// is the token after one that has been drawn but not yet appended.
  SampleRow plan_draw(int source_row, StepPlan& plan, bool follows_slot = false) const;
  /// The same draw, with the same random number, but no log-probabilities.
  SampleRow plan_draft(int source_row, StepPlan& plan, bool follows_slot = false) const;
  /// The same for scoring a token of the prompt.
  SampleRow plan_score(int source_row, TokenId token, StepPlan& plan) const;
  /// The mask of the draw after all the tokens that have been appended.
  void write_mask(std::span<MaskWord> mask) const;
  /// Why that mask allows no token, if that is so.
  std::optional<std::string> dead_end() const;

 private:
  template <typename Visit>
  void for_each_stop_token(const Visit& visit) const;
  void plan_mask(SampleRow& row, StepPlan& plan) const;
  void ask_for_logprobs(int top, SampleRow& row, StepPlan& plan) const;
  void plan_adjustments(int generated, std::vector<LogitAdjustment>& out) const;

  const SamplingRules* rules_;
  const SamplingParams* params_;
  int64_t seed_;
  uint64_t history_ = 0;
  int generated_ = 0;
  // How often each token is in the output; 0 if only in the prompt. Kept only for penalties.
  std::map<TokenId, int> counts_;
  const TokenFilter* first_filter_ = nullptr;
  OwnedFilter filter_;
};

}  // namespace lockstep::sched
