#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <span>

#include "lockstep/export.h"
#include "lockstep/options.h"
#include "lockstep/plugin/random.h"
#include "lockstep/request.h"

namespace lockstep {

/// Tokens in a block of the KV cache.
inline constexpr int kBlockTokens = 32;

inline constexpr int32_t kNoAdapter = -1;
inline constexpr int32_t kNoRow = -1;
inline constexpr int32_t kNoState = -1;

/// Consecutive tokens of one sequence, on consecutive rows.
struct Chunk {
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t position = 0;      ///< Of the first row; all earlier ones are in the cache.
  int32_t table_offset = 0;  ///< Where the sequence's blocks start in Batch::block_table.
  int32_t adapter = kNoAdapter;
  /// The same for the caches that have a window. This table too starts at the sequence's first
  /// token. In place of a block that has left the window it repeats a later one.
  int32_t window_table_offset = 0;
  int32_t state = kNoState;  ///< Its slot in each RecurrentState. No two chunks have the same.

  constexpr int32_t table_for(int window) const {
    return window > 0 ? window_table_offset : table_offset;
  }
};

/// The position of the earliest key that a query sees. A window of 0 has no limit.
constexpr int32_t first_key(int32_t position, int window) {
  return window > 0 && position >= window ? position + 1 - window : 0;
}

struct LogitAdjustment {
  TokenId token = 0;
  float bias = 0;
  float repetition = 1;
  float penalty = 0;

  LOCKSTEP_PORTABLE void apply(float* logits) const {
    float& x = logits[token];
    x += bias;
    // An extreme penalty saturates; only a mask makes a logit infinite.
    if (!std::isfinite(x)) return;
    x = x > 0 ? x / repetition : x * repetition;
    x = std::clamp(x - penalty, -FLT_MAX, FLT_MAX);
  }
};

/// A mask has a bit for each token, which is set if the token may be drawn.
using MaskWord = uint32_t;
inline constexpr int kMaskWordBits = 32;

constexpr bool is_allowed(const MaskWord* mask, TokenId token) {
  return (mask[token / kMaskWordBits] >> (token % kMaskWordBits) & 1) != 0;
}

inline constexpr TokenId kNoToken = -1;
inline constexpr int32_t kNoSlot = -1;

/// What a platform's memory keeps of a running sequence, so that its next step can be queued before
/// the host has seen its token.
struct TokenSlot {
  uint64_t history = 0;  ///< The hash_combine() of all its tokens, this one included.
  TokenId token = kNoToken;
};

/// Stands in Batch::tokens for the token that is in that slot when the batch runs.
constexpr TokenId token_in_slot(int32_t slot) { return kNoToken - 1 - slot; }

constexpr TokenId resolve_token(TokenId token, const TokenSlot* slots) {
  return token < kNoToken ? slots[kNoToken - 1 - token].token : token;
}

/// How to draw, or score, one token.
struct SampleRow {
  int32_t source_row = 0;     ///< The row of tokens whose hidden state predicts it.
  TokenId scored = kNoToken;  ///< If set, nothing is drawn and this is the result.
  float temperature = 0;
  float min_p = 0;
  float top_p = 1;
  int32_t top_k = 0;
  double uniform = 0;  ///< In [0, 1): the place in the cumulative distribution, in id order.
  int32_t first_adjustment = 0;
  int32_t adjustments = 0;  ///< A token appears once at most.
  int32_t first_mask_word = 0;
  /// 0, or enough for the vocabulary. The logit of a token that is not allowed becomes -inf.
  int32_t mask_words = 0;
  bool wants_logprobs = false;
  bool wants_drawn_logprob = false;
  LogprobsMode logprobs_mode = LogprobsMode::kRaw;
  int32_t top_logprobs = 0;  ///< This and `listed_tokens` are at most the vocabulary's size.
  int32_t first_listed_token = 0;
  int32_t listed_tokens = 0;
  int32_t adapter = kNoAdapter;

  int32_t slot = kNoSlot;  ///< For op::KeepTokens. No two rows of a batch have the same.
  /// The host has not seen the token before this one. The slot's history then counts, and neither
  /// `history` nor `uniform`.
  bool follows_slot = false;
  uint64_t history = 0;
  int64_t seed = 0;

  constexpr int32_t logprobs_room() const { return listed_tokens + top_logprobs; }

  constexpr double place(const TokenSlot* slots) const {
    return follows_slot ? uniform_after(slots[slot].history, seed) : uniform;
  }

  constexpr void keep(TokenId token, TokenSlot* slots) const {
    if (slot == kNoSlot) return;
    slots[slot] = {hash_combine(follows_slot ? slots[slot].history : history, token), token};
  }
};

struct SampleResult {
  TokenId token = kNoToken;  ///< kNoToken if a logit was NaN or +inf, or all were -inf.
  float logprob = 0;
  int32_t rank = 0;
  int32_t top_logprobs = 0;  ///< Fewer than asked for if few tokens are possible.
  float drawn_logprob = 0;   ///< If wanted: `logprob` as LogprobsMode::kProcessed would have it.
};

/// What varies from one launch of a Program to the next. It has tokens or samples, or is empty.
struct Batch {
  std::span<const TokenId> tokens;
  std::span<const Chunk> chunks;
  std::span<const int32_t> block_table;
  std::span<const int32_t> source_rows;  ///< For op::GatherRows and op::ReplaceRows.
  std::span<const int32_t> output_rows;  ///< For op::SelectRows.

  std::span<const SampleRow> samples;
  std::span<const LogitAdjustment> adjustments;
  std::span<const TokenId> listed_tokens;
  std::span<const MaskWord> masks;  ///< In the order of their rows.

  /// Where replicas share experts: the most rows that any of them has in this launch. It is given
  /// only to a platform that runs ahead, which cannot wait to count them.
  int64_t most_rows = 0;

  int64_t rows() const { return static_cast<int64_t>(tokens.size() + samples.size()); }
};

}  // namespace lockstep
