#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/hash.h"

namespace lockstep::sched {

using BlockId = int32_t;

/// Counts the users of KV blocks, and finds full blocks by the hash of all tokens up to their end.
///
/// A block that nobody uses stays findable until its memory is needed. Ids are handed out from 0
/// upwards, and new ones only when needed, so the memory of the rest need not exist.
class BlockPool {
 public:
  /// The pool grows to at most `spare` blocks more than were ever in use at once, until a prompt
  /// is seen to go on from an output. Conversations come back, so it then keeps all that fit.
  BlockPool(int capacity, int spare) : capacity_(capacity), spare_(spare) {}

  /// Raises `spare` until the next clear().
  void keep_spare(int spare) { raised_spare_ = std::max(raised_spare_, spare); }
  bool has_conversations() const { return has_conversations_; }

  int capacity() const { return capacity_; }
  int in_use() const { return in_use_; }
  int peak_in_use() const { return peak_in_use_; }
  int available() const { return capacity_ - in_use_; }
  /// All ids so far are below this.
  int extent() const { return static_cast<int>(blocks_.size()); }
  int users(BlockId id) const { return blocks_[id].users; }

  /// A block with one user. One must be available.
  BlockId allocate();
  void retain(BlockId id);
  /// Of a sequence's blocks, release the last first: it is the least likely to be found again.
  void release(BlockId id);

  /// Does nothing if another block has that content already.
  void publish(BlockId id, Hash128 hash, bool holds_output = false);
  /// Undoes that, if a block has that content.
  void withdraw(Hash128 hash);
  bool is_published(BlockId id) const { return blocks_[id].hash.has_value(); }
  /// A new prompt has found this block.
  void note_hit(BlockId id) { has_conversations_ |= blocks_[id].holds_output; }
  std::optional<BlockId> find(Hash128 hash) const;

  /// Forgets all blocks, of which none may be in use. Ids start from 0 again.
  void clear();

  /// Throws unless the counts, lists and index agree.
  void check_invariants() const;

 private:
  struct Block {
    int users = 0;
    bool holds_output = false;
    std::optional<Hash128> hash;
    std::list<BlockId>::iterator idle_entry;  // Valid with a hash and no users.
  };

  struct LowBits {
    size_t operator()(Hash128 hash) const { return hash.low; }
  };

  BlockId take_unused();

  int capacity_;
  int spare_;
  int raised_spare_ = 0;
  bool has_conversations_ = false;
  int in_use_ = 0;
  int peak_in_use_ = 0;
  std::vector<Block> blocks_;
  std::vector<BlockId> free_;  // Unused and without a hash.
  std::list<BlockId> idle_;    // Unused but findable, least recently used first.
  std::unordered_map<Hash128, BlockId, LowBits> index_;
};

}  // namespace lockstep::sched
