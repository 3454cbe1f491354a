#include <algorithm>
#include <cmath>
#include <optional>
#include <ranges>

#include "base/error.h"
#include "lockstep/logits_processor.h"

namespace lockstep {
namespace {

std::span<float> row_of(const TensorView& logits, size_t row) {
  return {static_cast<float*>(logits.data) + row * logits.strides[0],
          static_cast<size_t>(logits.shape[1])};
}

float& logit_of(std::span<float> logits, TokenId token) {
  if (token < 0 || token >= std::ssize(logits)) {
    fail<InvalidArgument>("the token id {} is out of range; the vocabulary has the ids 0 to {}",
                          token, logits.size() - 1);
  }
  return logits[token];
}

std::optional<TokenId> forced_token(const ThinkingBudget& budget, const LogitsRow& row) {
  const TokenId last = row.output.empty() ? row.prompt.back() : row.output.back();
  int thought = 0;
  for (const std::span<const TokenId> tokens : {row.output, row.prompt}) {
    for (const TokenId token : std::views::reverse(tokens)) {
      if (token == budget.end || (token == budget.start && thought < budget.tokens))
        return std::nullopt;
      if (token == budget.start) return last == budget.newline ? budget.end : budget.newline;
      ++thought;
    }
  }
  return std::nullopt;
}

}  // namespace

std::shared_ptr<const LogitsProcessor> ban_tokens(std::vector<TokenId> tokens) {
  return std::make_shared<const LogitsProcessor>(
      [banned = std::move(tokens)](const TensorView& logits, std::span<const LogitsRow> rows) {
        for (size_t row = 0; row < rows.size(); ++row) {
          for (const TokenId token : banned) logit_of(row_of(logits, row), token) = -INFINITY;
        }
      });
}

std::shared_ptr<const LogitsProcessor> limit_thinking(const ThinkingBudget& budget) {
  if (budget.tokens < 0)
    fail<InvalidArgument>("the thinking budget is {}; it must be 0 or more", budget.tokens);
  return std::make_shared<const LogitsProcessor>(
      [budget](const TensorView& logits, std::span<const LogitsRow> rows) {
        for (size_t row = 0; row < rows.size(); ++row) {
          const std::optional<TokenId> forced = forced_token(budget, rows[row]);
          if (!forced) continue;
          std::ranges::fill(row_of(logits, row), -INFINITY);
          logit_of(row_of(logits, row), *forced) = 0;
        }
      });
}

}  // namespace lockstep
