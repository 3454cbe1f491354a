#include "grammar/filter.h"

#include <algorithm>
#include <functional>
#include <optional>

namespace lockstep::grammar {
namespace {

class Filter final : public sched::TokenFilter {
 public:
  explicit Filter(Constraints constraints)
      : constraints_(std::make_shared<const Constraints>(std::move(constraints))) {}

  std::unique_ptr<TokenFilter> clone() const override { return std::make_unique<Filter>(*this); }
  void append(TokenId token) override { output_.push_back(token); }

  bool write_mask(std::span<MaskWord> mask) override {
    std::ranges::copy(constraints_->allowed, mask.begin());
    ban_bad_sequences(mask);
    const Grammar* grammar = constraints_->grammar.get();
    if (grammar == nullptr) return false;
    catch_up(*grammar);
    if (is_free(*grammar)) {
      for (const TokenId token : grammar->marker.overshooting(marker_state_))
        sched::ban_token(mask, token);
      return false;
    }
    const Matcher& matcher = matcher_ ? *matcher_ : grammar->start;
    std::ranges::transform(mask, matcher.mask(), mask.begin(), std::bit_and());
    if (output_.empty() && grammar->opener &&
        is_allowed(constraints_->allowed.data(), *grammar->opener))
      sched::allow_token(mask, *grammar->opener);
    return matcher.is_whole();
  }

  std::string error() const override {
    const std::string cause = matcher_ ? matcher_->error() : "";
    return cause.empty() ? cause : "the grammar cannot go on: " + cause;
  }

 private:
  bool is_free(const Grammar& grammar) const {
    const bool is_open = !grammar.opener || (!output_.empty() && output_[0] == *grammar.opener);
    return is_open && !grammar.marker.is_found(marker_state_);
  }

  void ban_bad_sequences(std::span<MaskWord> mask) const {
    for (const std::vector<TokenId>& bad : constraints_->bad_sequences) {
      const std::span start = std::span(bad).first(bad.size() - 1);
      if (start.size() <= output_.size() &&
          std::ranges::equal(start, std::span(output_).last(start.size())))
        sched::ban_token(mask, bad.back());
    }
  }

  // The matcher computes each position's mask, even one that a copy has computed for a draft. Its
  // limits depend on what it has cached, so it must do the same work with drafts as without.
  void catch_up(const Grammar& grammar) {
    for (const TokenId token : std::span(output_).subspan(read_)) {
      if (is_free(grammar)) {
        marker_state_ = grammar.marker.advance(marker_state_, token);
        continue;
      }
      if (!matcher_) matcher_.emplace(grammar.start);
      matcher_->append(token);
    }
    read_ = output_.size();
  }

  std::shared_ptr<const Constraints> constraints_;
  std::vector<TokenId> output_;
  size_t read_ = 0;  // The tokens that the marker or the matcher has had.
  size_t marker_state_ = 0;
  std::optional<Matcher> matcher_;  // Until its first token, the grammar's own stands for it.
};

}  // namespace

std::unique_ptr<sched::TokenFilter> make_filter(Constraints constraints) {
  return std::make_unique<Filter>(std::move(constraints));
}

}  // namespace lockstep::grammar
