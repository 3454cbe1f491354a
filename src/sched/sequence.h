#pragma once

#include <optional>
#include <span>
#include <vector>

#include "sched/block_pool.h"
#include "sched/image_tile_pool.h"
#include "sched/sampling_state.h"

namespace lockstep::sched {

/// What a running sequence holds of the Cache.
struct Holdings {
  /// By position. Even a model that keeps nothing in them has them, for the prefix cache's books.
  std::vector<BlockId> blocks;
  /// By position too, but those before `window_start` have been given back.
  std::vector<BlockId> window_blocks;
  int window_start = 0;
  BlockId state = kNoState;
  int published_blocks = 0;  ///< These first ones have been offered to the prefix cache.
  /// The length at which another prompt was seen to part from this one, if no state is kept there.
  int branch = 0;
  /// The state that it published last, if its next one makes that needless.
  std::optional<Hash128> passing_state;
};

/// One sample of a request. Its owner keeps it in place until it has left the scheduler.
struct Sequence {
  RequestId request = 0;
  int index = 0;
  SamplingState sampling;
  bool has_processor = false;
  int max_length = 0;  ///< Of its tokens; no draft goes past it.
  /// Ids are never reused, so the prefix cache tells an adapter's versions apart.
  int32_t adapter = kNoAdapter;
  std::span<const ImageTile> tiles;  ///< By position.
  Hash128 cache_salt;
  int64_t priority = 0;  ///< The lowest goes first.

  std::vector<TokenId> tokens;  ///< The prompt and the output so far.
  int prompt_length = 0;
  int computed = 0;  ///< How many of its tokens the cache has taken in.
  /// The first position whose hidden state is still needed to score the prompt, if any is.
  std::optional<int> next_scored;
  std::optional<int> cached_tokens;  ///< Found in the prefix cache when it was first admitted.
  Holdings held;
  std::vector<Hash128> block_hashes;
  std::vector<TokenId> drafts;  ///< Guesses of its next tokens, which its next step checks.
  /// Samples that fork from this one at the end of the prompt, and have no tokens until then.
  std::vector<Sequence*> forks;
  /// A step may be planned before the host has seen the last token. These are how many of its
  /// tokens are still on their way, and the slot that holds the newest on a device that runs ahead.
  int awaited = 0;
  int32_t slot = kNoSlot;

  int length() const { return static_cast<int>(tokens.size()); }
  int planned_length() const { return length() + awaited; }
  /// The token that it awaits is its last, so it needs no further step.
  bool is_ending() const { return awaited > 0 && planned_length() >= max_length; }
  int pending_rows() const { return length() - computed; }

  /// How many drafts it could use. That is none unless it is decoding.
  int draft_room() const {
    const bool is_decoding = length() > prompt_length && computed == length() - 1;
    return is_decoding && !has_processor ? max_length - length() - 1 : 0;
  }

  void append(TokenId token) {
    tokens.push_back(token);
    sampling.append(token);
  }
};

}  // namespace lockstep::sched
