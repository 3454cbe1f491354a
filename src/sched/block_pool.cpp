#include "sched/block_pool.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep::sched {

BlockId BlockPool::allocate() {
  check_invariant(available() > 0, "a KV block is available");
  const BlockId id = take_unused();
  retain(id);
  return id;
}

BlockId BlockPool::take_unused() {
  if (!free_.empty()) {
    const BlockId id = free_.back();
    free_.pop_back();
    return id;
  }
  const bool may_grow =
      extent() < capacity_ &&
      (has_conversations_ || extent() - peak_in_use_ < std::max(spare_, raised_spare_));
  if (may_grow || idle_.empty()) {
    blocks_.emplace_back();
    return extent() - 1;
  }
  const BlockId id = idle_.front();
  idle_.pop_front();
  index_.erase(*blocks_[id].hash);
  blocks_[id].hash.reset();
  return id;
}

void BlockPool::retain(BlockId id) {
  Block& block = blocks_[id];
  if (block.users++ > 0) return;
  if (block.hash) idle_.erase(block.idle_entry);
  peak_in_use_ = std::max(peak_in_use_, ++in_use_);
}

void BlockPool::release(BlockId id) {
  Block& block = blocks_[id];
  if (--block.users > 0) return;
  --in_use_;
  if (block.hash) {
    block.idle_entry = idle_.insert(idle_.end(), id);
  } else {
    free_.push_back(id);
  }
}

void BlockPool::publish(BlockId id, Hash128 hash, bool holds_output) {
  if (index_.emplace(hash, id).second) blocks_[id].hash = hash;
  blocks_[id].holds_output = holds_output;
}

void BlockPool::withdraw(Hash128 hash) {
  const auto entry = index_.extract(hash);
  if (!entry) return;
  Block& block = blocks_[entry.mapped()];
  block.hash.reset();
  if (block.users > 0) return;
  idle_.erase(block.idle_entry);
  free_.push_back(entry.mapped());
}

std::optional<BlockId> BlockPool::find(Hash128 hash) const {
  const auto entry = index_.find(hash);
  if (entry == index_.end()) return std::nullopt;
  return entry->second;
}

void BlockPool::clear() {
  check_invariant(in_use_ == 0, "no block is in use");
  blocks_.clear();
  free_.clear();
  idle_.clear();
  index_.clear();
  has_conversations_ = false;
  raised_spare_ = 0;
}

void BlockPool::check_invariants() const {
  const auto used = std::ranges::count_if(blocks_, [](const Block& b) { return b.users > 0; });
  check_invariant(used == in_use_ && extent() <= capacity_, "the count of used blocks is right");
  check_invariant(used + free_.size() + idle_.size() == blocks_.size(), "no block is lost");
  for (const BlockId id : free_) {
    check_invariant(blocks_[id].users == 0 && !blocks_[id].hash, "a free block is blank");
  }
  for (const BlockId id : idle_) {
    check_invariant(blocks_[id].users == 0 && blocks_[id].hash, "an idle block is findable");
  }
  for (const auto& [hash, id] : index_) {
    check_invariant(blocks_[id].hash == hash, "the index leads to the right block");
  }
}

}  // namespace lockstep::sched
