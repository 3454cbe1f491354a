#pragma once

#include <deque>
#include <span>
#include <vector>

#include "sched/block_pool.h"
#include "sched/image_tile_pool.h"
#include "sched/sampling_state.h"
#include "sched/step_plan.h"

namespace lockstep::sched {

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
  int computed = 0;  ///< How many tokens have their KV in `blocks`.
  /// The first position whose hidden state is still needed to score the prompt, if any is.
  std::optional<int> next_scored;
  std::optional<int> cached_tokens;  ///< Found in the prefix cache when it was first admitted.
  std::vector<BlockId> blocks;
  std::vector<Hash128> block_hashes;
  int published_blocks = 0;     ///< These first ones have been offered to the prefix cache.
  std::vector<TokenId> drafts;  ///< Guesses of its next tokens, which its next step checks.
  /// Samples that fork from this one at the end of the prompt, and have no tokens until then.
  std::vector<Sequence*> forks;
  /// On a platform that runs ahead, a step is planned before the host has seen the last token.
  /// These are how many of its tokens are still on their way, and the slot on the device that holds
  /// the newest.
  int awaited = 0;
  int32_t slot = kNoSlot;

  int length() const { return static_cast<int>(tokens.size()); }
  int planned_length() const { return length() + awaited; }
  /// The token that it awaits is its last, so it needs no further step.
  bool is_ending() const { return awaited > 0 && planned_length() >= max_length; }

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

struct ImageTileOwner {
  RequestId request = 0;
  size_t tile = 0;  ///< In Sequence::tiles.
};

struct ScheduledStep {
  StepPlan plan;
  std::vector<Sequence*> owners;            ///< Of each of the plan's samples.
  std::vector<Sequence*> processor_owners;  ///< Of each of its processor_samples.
  std::vector<Sequence*> chunk_owners;
  /// Of each of the plan's tiles. The caller fills in their pixels.
  std::vector<ImageTileOwner> tile_owners;
};

/// Continuous batching, by priority and then by arrival. Each step gives the running sequences
/// their next token or chunk, and admits waiting ones into what is left. When KV blocks run out,
/// the last sequence in that order gives up its own and is computed again later.
class Scheduler {
 public:
  struct Limits {
    int max_sequences = 0;
    int max_tokens = 0;  ///< In one step.
    int blocks = 0;
    int spare_blocks = 0;  ///< See BlockPool.
    bool prefix_caching = true;
    int tile_tokens = 0;
    bool runs_ahead = false;  ///< Keeps new tokens in slots on the device. It excludes drafts.
  };

  struct Counters {
    int64_t steps = 0;
    int64_t computed_tokens = 0;
    int64_t cached_tokens = 0;
    int64_t prefill_chunks = 0;
    int64_t preemptions = 0;
    int64_t accepted_drafts = 0;
    int64_t rejected_drafts = 0;
    int64_t encoded_tiles = 0;
  };

  explicit Scheduler(const Limits& limits);

  /// Queues the samples of one prompt. Each must fit the KV cache alone, at its full length.
  void add(std::span<Sequence> samples, std::span<const TokenId> prompt);
  bool has_work() const { return !running_.empty() || !waiting_.empty(); }

  /// Plans the next step, which must then be run. Before this, the caller must append each token
  /// that earlier steps have drawn, or finish its sequence. If can_plan_ahead() is true, the tokens
  /// of the last step may still be missing.
  ScheduledStep schedule();
  /// Whether the next step can be planned without the last one's tokens: it has work, none of its
  /// rows needs its token on the host, and it preempts nobody.
  bool can_plan_ahead();
  /// Call this once a token is appended to a sequence that goes on.
  void note_token(Sequence& sequence);
  /// A step samples once for a sequence's last token, and once more for each of its drafts. Call
  /// this after appending a token. It returns whether the token equals the next draft, in which
  /// case the next sample is valid too.
  bool check_draft(Sequence& sequence);
  /// Tries to give a running sequence blocks for that many tokens, but never at the price of a
  /// preemption. Returns how many it has room for.
  int reserve(Sequence& sequence, int tokens);
  /// A step in flight may still use the blocks and the slot that this frees. That is safe, since
  /// their next user comes later in the platform's queue.
  void finish(Sequence& sequence);
  /// Drops all samples of a request, running or waiting.
  void remove(RequestId request);
  /// Gives all samples of a request another adapter. The running ones go back to wait.
  void change_adapter(std::span<Sequence> samples, int32_t adapter);

  /// For when no KV is valid any more: forgets all prefixes and tiles, and sends the running
  /// sequences back to wait.
  void forget_kv();

  int running() const { return running_sequences_; }
  const Counters& counters() const { return counters_; }
  const BlockPool& pool() const { return pool_; }

 private:
  bool needs_block(const Sequence& sequence) const;
  bool make_room(Sequence& sequence, StepPlan& plan);
  void requeue(Sequence& sequence);
  bool has_room_for(const Sequence& sequence) const;
  bool fits(const Sequence& sequence, std::span<const BlockId> cached) const;
  bool admit(Sequence& sequence);
  std::vector<BlockId> find_cached(Sequence& sequence) const;
  Hash128 block_hash(Sequence& sequence, size_t block) const;
  void publish_blocks(Sequence& sequence);
  size_t advance(size_t place, ScheduledStep& step);
  Chunk plan_chunk(size_t place, StepPlan& plan);
  void plan_tiles(const Sequence& sequence, const Chunk& chunk, ScheduledStep& step);
  void plan_draws(Sequence& sequence, int row, ScheduledStep& step);
  int32_t take_slot();
  void plan_scores(Sequence& sequence, const Chunk& chunk, ScheduledStep& step);
  void fork(const Sequence& parent, Sequence& child);
  void release_blocks(Sequence& sequence);

  Limits limits_;
  BlockPool pool_;
  ImageTilePool tiles_;
  std::vector<Sequence*> running_;  // By priority, and then oldest first.
  std::deque<Sequence*> waiting_;
  int running_sequences_ = 0;  // Counts the forks that have not begun yet too.
  int32_t slot_extent_ = 0;
  std::vector<int32_t> free_slots_;
  Counters counters_;
};

}  // namespace lockstep::sched
