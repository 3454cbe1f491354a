#pragma once

#include <deque>
#include <span>
#include <vector>

#include "sched/block_pool.h"
#include "sched/sampling_state.h"
#include "sched/step_plan.h"
#include "sched/tile_pool.h"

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
  std::span<const Tile> tiles;  ///< By position.
  Hash128 cache_salt;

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
  std::vector<Sequence*> followers;

  int length() const { return static_cast<int>(tokens.size()); }

  /// How many drafts it has a use for. Only one that is decoding has any.
  int draft_room() const {
    const bool is_decoding = length() > prompt_length && computed == length() - 1;
    return is_decoding && !has_processor ? max_length - length() - 1 : 0;
  }

  void append(TokenId token) {
    tokens.push_back(token);
    sampling.append(token);
  }
};

struct TileOwner {
  RequestId request = 0;
  size_t tile = 0;  ///< In Sequence::tiles.
};

struct Step {
  StepPlan plan;
  std::vector<Sequence*> owners;  ///< Of each of the plan's samples.
  std::vector<Sequence*> hosted_owners;
  std::vector<Sequence*> chunk_owners;
  std::vector<TileOwner> tile_owners;  ///< Of each of the plan's tiles, which lack their pixels.
};

/// Continuous batching, first come first served. Each step gives the running sequences their next
/// token or chunk, and admits waiting ones into what is left. When KV blocks run out, the youngest
/// sequence gives up its own and is computed again later.
class Scheduler {
 public:
  struct Limits {
    int max_sequences = 0;
    int max_tokens = 0;  ///< In one step.
    int blocks = 0;
    int spare_blocks = 0;  ///< See BlockPool.
    bool prefix_caching = true;
    int tile_tokens = 0;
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

  /// Plans the next step, which must then be run. Before the one after it, each sequence that drew
  /// a token must have it appended or be finished.
  Step schedule();
  /// A sequence with drafts has a sample for each, after its first. Call this once a token is
  /// appended: it says whether that was the next draft, so that the next sample holds too.
  bool check_draft(Sequence& sequence);
  /// Tries to give a running sequence blocks for that many tokens, but never at the price of a
  /// preemption. Returns how many it has room for.
  int reserve(Sequence& sequence, int tokens);
  void finish(Sequence& sequence);
  /// Drops all samples of a request, running or waiting.
  void remove(RequestId request);
  /// Gives all samples of a request another adapter. The running ones go back to wait.
  void change_adapter(std::span<Sequence> samples, int32_t adapter);

  /// For when no KV is valid any more: forgets all prefixes and tiles, and sends the running
  /// sequences back to wait.
  void forget_kv();

  int running() const { return seats_; }
  const Counters& counters() const { return counters_; }
  const BlockPool& pool() const { return pool_; }

 private:
  bool make_room(Sequence& sequence, StepPlan& plan);
  void requeue(Sequence& sequence);
  bool admit(Sequence& sequence);
  std::vector<BlockId> find_cached(Sequence& sequence) const;
  Hash128 block_hash(Sequence& sequence, size_t block) const;
  size_t advance(size_t place, Step& step);
  Chunk plan_chunk(size_t place, StepPlan& plan);
  void plan_tiles(const Sequence& sequence, const Chunk& chunk, Step& step);
  static void plan_draws(Sequence& sequence, int row, Step& step);
  void plan_scores(Sequence& sequence, const Chunk& chunk, Step& step);
  void fork(const Sequence& leader, Sequence& follower);
  void release_blocks(Sequence& sequence);

  Limits limits_;
  BlockPool pool_;
  TilePool tiles_;
  std::vector<Sequence*> running_;  // Oldest first.
  std::deque<Sequence*> waiting_;
  int seats_ = 0;  // The running sequences and their followers.
  Counters counters_;
};

}  // namespace lockstep::sched
