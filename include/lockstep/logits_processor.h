#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "lockstep/export.h"
#include "lockstep/tensor.h"

namespace lockstep {

using TokenId = int32_t;

/// The sample that a row of logits belongs to.
struct LogitsRow {
  std::span<const TokenId> prompt;
  std::span<const TokenId> output;  ///< So far.
  void* argument = nullptr;         ///< The request's `processor_argument`.
};

/// Changes float32 logits [rows, vocabulary] in place, after the penalties and before temperature.
/// Requests that share one processor share its calls, so a row's result must not depend on the
/// others. It runs on the engine's own thread, and must not call the engine. If it throws, the
/// requests of that call fail with the cause.
using LogitsProcessor = std::function<void(const TensorView& logits, std::span<const LogitsRow>)>;

/// Never draws these tokens.
LOCKSTEP_API std::shared_ptr<const LogitsProcessor> ban_tokens(std::vector<TokenId> tokens);

struct ThinkingBudget {
  int tokens = 0;
  TokenId start = 0;  ///< Such as the id of "<think>".
  TokenId end = 0;
  TokenId newline = 0;
};

/// Once `tokens` have followed an unclosed `start`, forces `newline` (unless that is the last token
/// already) and then `end`.
LOCKSTEP_API std::shared_ptr<const LogitsProcessor> limit_thinking(const ThinkingBudget& budget);

}  // namespace lockstep
