#pragma once

#include "base/cache_kinds.h"
#include "base/range.h"
#include "sched/limits.h"
#include "sched/sequence.h"
#include "sched/step_plan.h"

namespace lockstep::sched {

/// The most blocks that one token's window touches.
int blocks_in_window(int window);

/// The books of what layers keep of each sequence: which blocks it holds, which it shares, and
/// which prefixes a new one can go on from.
///
/// A prefix is a whole number of blocks, and counts only if every kind of layer can go on from it.
/// That takes all of its full blocks, the window blocks that its next token sees, and the recurrent
/// state at its very end. A state is large, so only a few are kept for each sequence: at the last
/// whole block of its prompt, where another prompt parts from it, and at its newest whole block.
class Cache {
 public:
  struct Prefix {
    int blocks = 0;
    int full_blocks = 0;  ///< How far it would reach if only the full blocks counted.
  };

  explicit Cache(const Limits& limits);

  Prefix find_prefix(Sequence& sequence) const;
  /// Whether the step that is being planned makes the state that this prefix lacks.
  bool will_grow(Sequence& sequence, const Prefix& prefix) const;
  bool fits(Sequence& sequence, const Prefix& prefix) const;
  /// Takes the prefix, and the full blocks of all other tokens, so that no prefill is left half
  /// done. The next make_room() then succeeds.
  void admit(Sequence& sequence, const Prefix& prefix);

  /// Call this before a step is planned. It frees what has left the sequences' windows, and
  /// publishes the states that the last step has made.
  void begin_step(std::span<Sequence* const> running);
  /// Whether make_room() would succeed for all of them.
  bool has_room_for_next(std::span<Sequence* const> sequences) const;
  /// Gives the sequence blocks of its own for its next token. Returns false if a pool is empty.
  bool make_room(Sequence& sequence, StepPlan& plan);
  /// Then tries for that many tokens in all, but takes no pool below `kept` blocks. Returns how
  /// many it has room for.
  int reserve(Sequence& sequence, int tokens, int kept);
  /// Where a chunk that would run to `end` must stop, so that a state is kept.
  int end_chunk(Sequence& sequence, int end);
  /// Gives the plan's last chunk its window's table and its state.
  void describe(const Sequence& sequence, StepPlan& plan) const;
  /// Offers the prefix cache the blocks that are computed, and whose tokens the host has seen.
  void publish_blocks(Sequence& sequence);

  void share(const Sequence& parent, Sequence& child);
  void release(Sequence& sequence);
  /// Forgets all prefixes. No sequence may hold anything.
  void clear();

  const BlockPool& pool(CacheKind kind) const { return pools_[kind]; }
  PerCache<int32_t> extents() const;

 private:
  Hash128 block_hash(Sequence& sequence, int block) const;
  int first_window_block(int position) const;
  int longest_servable(Sequence& sequence, int blocks) const;
  int count_in_use(CacheKind kind, Sequence& sequence, Range blocks) const;
  void take_found(CacheKind kind, Sequence& sequence, Range blocks, std::vector<BlockId>& table);
  void note_hits(const Sequence& sequence, const Prefix& prefix);
  bool lacks_own(CacheKind kind, const std::vector<BlockId>& table, int position) const;
  void take_own(CacheKind kind, std::vector<BlockId>& table, int position, StepPlan& plan);
  void replace_by_copy(CacheKind kind, BlockId& block, StepPlan& plan);
  void take_own_state(Sequence& sequence, StepPlan& plan);
  void slide_window(Holdings& held, int first_block);
  void publish_state(Sequence& sequence);

  Limits limits_;
  PerCache<BlockPool> pools_;
  std::vector<Hash128> coming_states_;  // The next begin_step() publishes them.
};

/// What keeps the cached work of requests apart, besides their tokens.
Hash128 salt_of(const Sequence& sequence);
Hash128 hash_tile(Hash128 previous, const ImageTile& tile, uint64_t number);

}  // namespace lockstep::sched
