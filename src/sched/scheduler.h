#pragma once

#include <span>
#include <vector>

#include "sched/cache.h"
#include "sched/waiting_queue.h"

namespace lockstep::sched {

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
///
/// For a pipeline a step is a micro-batch, which takes only one stage's share of the work. All
/// stages run the steps in order, so a step may build on the KV of one that is still in flight.
class Scheduler {
 public:
  using Limits = sched::Limits;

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
  /// Queues a sample that has drawn `output` on another replica.
  void resume(Sequence& sample, std::span<const TokenId> prompt, std::span<const TokenId> output);
  /// Drops a sample that has drawn a token and awaits none, whether it runs or waits.
  void withdraw(Sequence& sample);
  bool has_work() const { return !running_.empty() || !waiting_.empty(); }

  /// Plans the next step, which must then be run. Before this, the caller must append each token
  /// that earlier steps have drawn, or finish its sequence. If can_plan_ahead() is true, the tokens
  /// of the steps in flight may still be missing.
  ScheduledStep schedule();
  /// Whether the next step can be planned without those tokens: it has work, none of its
  /// rows needs its token on the host, and it preempts nobody.
  bool can_plan_ahead();
  /// Call this once a token is appended to a sequence that goes on.
  void note_token(Sequence& sequence);
  /// A step samples once for a sequence's last token, and once more for each of its drafts. Call
  /// this after appending a token. It returns whether the token equals the next draft, in which
  /// case the next sample is valid too.
  bool check_draft(Sequence& sequence);
  /// Tries to give a running sequence blocks for that many tokens, but never at the price of a
  /// preemption. Returns how many of them it has room for.
  int reserve(Sequence& sequence, int tokens);
  /// A step in flight may still use the blocks and the slot that this frees. That is safe, since
  /// their next user comes later in each rank's queue.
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
  const Cache& cache() const { return cache_; }

 private:
  /// What the step that is being planned may take.
  struct Budget {
    int tokens = 0;
    int decoding = 0;  ///< Running sequences that have one row to compute.
  };

  bool can_go_on(const Sequence& sequence) const;
  std::vector<Sequence*> going_on() const;
  Budget choose_budget() const;
  int64_t count_prefill_rows() const;
  bool make_room(Sequence& sequence, StepPlan& plan);
  bool has_budget(const StepPlan& plan) const { return std::ssize(plan.tokens) < budget_.tokens; }
  void requeue(Sequence& sequence);
  bool has_room_for(const Sequence& sequence) const;
  void admit_waiting(ScheduledStep& step);
  void admit(Sequence& sequence, const Cache::Prefix& prefix, StepPlan& plan);
  size_t advance(size_t place, ScheduledStep& step);
  Chunk plan_chunk(size_t place, StepPlan& plan);
  void plan_tiles(const Sequence& sequence, const Chunk& chunk, ScheduledStep& step);
  void plan_draws(Sequence& sequence, int row, ScheduledStep& step);
  int32_t take_slot();
  void plan_scores(Sequence& sequence, const Chunk& chunk, ScheduledStep& step);
  void fork(const Sequence& parent, Sequence& child);
  void release_blocks(Sequence& sequence);

  Limits limits_;
  Budget budget_;
  Cache cache_;
  ImageTilePool tiles_;
  std::vector<Sequence*> running_;  // By priority, and then oldest first.
  WaitingQueue waiting_;
  int running_sequences_ = 0;  // Counts the forks that have not begun yet too.
  int32_t slot_extent_ = 0;
  std::vector<int32_t> free_slots_;
  Counters counters_;
};

}  // namespace lockstep::sched
