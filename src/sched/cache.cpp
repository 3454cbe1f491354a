#include "sched/cache.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "base/error.h"

namespace lockstep::sched {
namespace {

template <typename T>
Hash128 hash_more(Hash128 previous, std::span<const T> items) {
  static_assert(std::has_unique_object_representations_v<T>);
  return hash_bytes({reinterpret_cast<const char*>(items.data()), items.size_bytes()}, previous);
}

int blocks_for(int tokens) { return static_cast<int>(ceil_div(tokens, kBlockTokens)); }

// The longest prefix that the same prompt could go on from, since its last token is computed again.
int reusable_prompt(const Sequence& sequence) {
  return (sequence.prompt_length - 1) / kBlockTokens * kBlockTokens;
}

std::span<const BlockId> live_window(const Holdings& held) {
  return std::span(held.window_blocks).subspan(held.window_start);
}

// Without some headroom a newcomer would be preempted on the next step.
bool has_available(const BlockPool& pool, int blocks) {
  return blocks + (pool.in_use() > 0 ? pool.capacity() / 100 : 0) <= pool.available();
}

}  // namespace

int blocks_in_window(int window) { return blocks_for(window - 1) + 1; }

Hash128 salt_of(const Sequence& sequence) {
  const auto [low, high] = sequence.cache_salt;
  return {low + static_cast<uint64_t>(sequence.adapter - kNoAdapter), high};
}

Hash128 hash_tile(Hash128 previous, const ImageTile& tile, uint64_t number) {
  return hash_more<uint64_t>(previous, std::array{tile.hash.low, tile.hash.high, number});
}

Cache::Cache(const Limits& limits)
    : limits_(limits),
      pools_{{limits.blocks, limits.spare_blocks},
             {limits.window_blocks, limits.spare_blocks},
             {limits.states, limits.spare_blocks < limits.blocks ? 0 : limits.states}} {
  check_invariant(limits.states == 0 || limits.states >= limits.max_sequences,
                  "every running sequence can have a state");
}

// The hash of all that a whole block depends on: the tokens and images up to its end, the adapter
// and the cache salt.
Hash128 Cache::block_hash(Sequence& sequence, int block) const {
  std::vector<Hash128>& hashes = sequence.block_hashes;
  while (std::ssize(hashes) <= block) {
    const int begin = static_cast<int>(hashes.size()) * kBlockTokens;
    Hash128 hash = hashes.empty() ? salt_of(sequence) : hashes.back();
    hash = hash_more<TokenId>(hash, std::span(sequence.tokens).subspan(begin, kBlockTokens));
    for (const ImageTile& tile :
         tiles_within(sequence.tiles, limits_.tile_tokens, begin, begin + kBlockTokens)) {
      hash = hash_tile(hash, tile, tile.position);
    }
    hashes.push_back(hash);
  }
  return hashes[block];
}

int Cache::first_window_block(int position) const {
  return first_key(position, limits_.window) / kBlockTokens;
}

Cache::Prefix Cache::find_prefix(Sequence& sequence) const {
  if (!limits_.prefix_caching) return {};
  // The cache holds no hidden states. So the last token, and any token that is to be scored, must
  // be computed again.
  const int reusable = sequence.next_scored.value_or(sequence.length() - 1) / kBlockTokens;
  int found = 0;
  while (found < reusable && pools_.full.find(block_hash(sequence, found))) ++found;
  return {longest_servable(sequence, found), found};
}

int Cache::longest_servable(Sequence& sequence, int blocks) const {
  while (blocks > 0) {
    if (limits_.states > 0 && !pools_.state.find(block_hash(sequence, blocks - 1))) {
      --blocks;
      continue;
    }
    const int first = limits_.window > 0 ? first_window_block(blocks * kBlockTokens) : blocks;
    int kept = blocks;
    while (kept > first && pools_.window.find(block_hash(sequence, kept - 1))) --kept;
    if (kept == first) break;
    blocks = kept - 1;  // Every longer prefix would need the missing block too.
  }
  return blocks;
}

bool Cache::will_grow(Sequence& sequence, const Prefix& prefix) const {
  return prefix.full_blocks > prefix.blocks &&
         std::ranges::count(coming_states_, block_hash(sequence, prefix.full_blocks - 1)) > 0;
}

int Cache::count_in_use(CacheKind kind, Sequence& sequence, Range blocks) const {
  int count = 0;
  for (auto block = static_cast<int>(blocks.begin); block < blocks.end; ++block)
    count += pools_[kind].users(*pools_[kind].find(block_hash(sequence, block))) > 0 ? 1 : 0;
  return count;
}

bool Cache::fits(Sequence& sequence, const Prefix& prefix) const {
  const int total = blocks_for(sequence.length());
  const int shared = count_in_use(CacheKind::kFull, sequence, {0, prefix.blocks});
  if (!has_available(pools_.full, total - shared)) return false;
  if (limits_.window == 0) return true;
  const Range seen{first_window_block(prefix.blocks * kBlockTokens), prefix.blocks};
  const int at_once = std::min(total, blocks_in_window(limits_.window));
  return has_available(pools_.window, at_once - count_in_use(CacheKind::kWindow, sequence, seen));
}

void Cache::take_found(CacheKind kind, Sequence& sequence, Range blocks,
                       std::vector<BlockId>& table) {
  table.resize(blocks.end);
  for (auto block = static_cast<int>(blocks.begin); block < blocks.end; ++block) {
    table[block] = *pools_[kind].find(block_hash(sequence, block));
    pools_[kind].retain(table[block]);
  }
}

void Cache::admit(Sequence& sequence, const Prefix& prefix) {
  if (!sequence.cached_tokens) note_hits(sequence, prefix);
  sequence.computed = prefix.blocks * kBlockTokens;
  Holdings& held = sequence.held = {.published_blocks = prefix.blocks,
                                    .branch = prefix.full_blocks * kBlockTokens};
  take_found(CacheKind::kFull, sequence, {0, prefix.blocks}, held.blocks);
  while (std::ssize(held.blocks) < blocks_for(sequence.length()))
    held.blocks.push_back(pools_.full.allocate());
  if (limits_.window > 0) {
    held.window_start = first_window_block(sequence.computed);
    take_found(CacheKind::kWindow, sequence, {held.window_start, prefix.blocks},
               held.window_blocks);
  }
  if (limits_.states > 0 && prefix.blocks > 0) {
    held.state = *pools_.state.find(block_hash(sequence, prefix.blocks - 1));
    pools_.state.retain(held.state);
  }
}

// Only the full blocks can tell that conversations come back: the other pools forget too soon.
void Cache::note_hits(const Sequence& sequence, const Prefix& prefix) {
  for (int block = 0; block < prefix.full_blocks; ++block)
    pools_.full.note_hit(*pools_.full.find(sequence.block_hashes[block]));
  if (!pools_.full.has_conversations()) return;
  pools_.window.keep_spare(limits_.window_blocks);
  pools_.state.keep_spare(limits_.states);
}

void Cache::begin_step(std::span<Sequence* const> running) {
  coming_states_.clear();
  if (limits_.window == 0 && limits_.states == 0) return;
  // There is room for each sequence's newest state, and for its prompt's.
  pools_.state.keep_spare(2 * static_cast<int>(running.size()));
  for (Sequence* sequence : running) {
    if (limits_.window > 0) slide_window(sequence->held, first_window_block(sequence->computed));
    if (limits_.states > 0) publish_state(*sequence);
  }
}

void Cache::slide_window(Holdings& held, int first_block) {
  for (; held.window_start < first_block; ++held.window_start)
    pools_.window.release(held.window_blocks[held.window_start]);
}

// Not within the step that makes it, as blocks are: a sequence copies its state before a step runs.
void Cache::publish_state(Sequence& sequence) {
  const int length = sequence.computed;
  Holdings& held = sequence.held;
  const bool is_whole = length > 0 && length % kBlockTokens == 0 && length <= sequence.length();
  if (!limits_.prefix_caching || !is_whole || pools_.state.is_published(held.state)) return;
  const Hash128 hash = block_hash(sequence, length / kBlockTokens - 1);
  if (pools_.state.find(hash)) return;
  pools_.state.publish(held.state, hash);
  if (held.passing_state) pools_.state.withdraw(*held.passing_state);
  const bool lasts = length == held.branch || length == reusable_prompt(sequence);
  held.passing_state = lasts ? std::nullopt : std::optional(hash);
}

bool Cache::lacks_own(CacheKind kind, const std::vector<BlockId>& table, int position) const {
  const size_t index = position / kBlockTokens;
  return index == table.size() || pools_[kind].users(table[index]) > 1;
}

bool Cache::has_room_for_next(std::span<Sequence* const> sequences) const {
  const auto suffices = [&](CacheKind kind, std::vector<BlockId> Holdings::* table) {
    return std::ranges::count_if(sequences, [&](const Sequence* sequence) {
             return lacks_own(kind, sequence->held.*table, sequence->computed);
           }) <= pools_[kind].available();
  };
  return suffices(CacheKind::kFull, &Holdings::blocks) &&
         (limits_.window == 0 || suffices(CacheKind::kWindow, &Holdings::window_blocks));
}

bool Cache::make_room(Sequence& sequence, StepPlan& plan) {
  Holdings& held = sequence.held;
  const auto lacks = [&](CacheKind kind, const std::vector<BlockId>& table) {
    return lacks_own(kind, table, sequence.computed);
  };
  if (!has_room_for_next(std::array{&sequence})) return false;
  if (lacks(CacheKind::kFull, held.blocks))
    take_own(CacheKind::kFull, held.blocks, sequence.computed, plan);
  if (limits_.window > 0 && lacks(CacheKind::kWindow, held.window_blocks))
    take_own(CacheKind::kWindow, held.window_blocks, sequence.computed, plan);
  if (limits_.states > 0) take_own_state(sequence, plan);
  return true;
}

// The prompt's last block is shared with the other samples until each writes to it.
void Cache::take_own(CacheKind kind, std::vector<BlockId>& table, int position, StepPlan& plan) {
  const size_t index = position / kBlockTokens;
  if (index < table.size()) return replace_by_copy(kind, table[index], plan);
  table.push_back(pools_[kind].allocate());
}

void Cache::replace_by_copy(CacheKind kind, BlockId& block, StepPlan& plan) {
  const BlockId shared = std::exchange(block, pools_[kind].allocate());
  plan.copies[kind].push_back({block, shared});
  pools_[kind].release(shared);
}

// Each running sequence holds one state at most, so one that shares its own always finds another.
void Cache::take_own_state(Sequence& sequence, StepPlan& plan) {
  BlockPool& pool = pools_.state;
  BlockId& state = sequence.held.state;
  if (state == kNoState) {
    state = pool.allocate();
  } else if (pool.users(state) > 1 || (pool.is_published(state) && pool.available() > 0)) {
    replace_by_copy(CacheKind::kState, state, plan);
  } else if (pool.is_published(state)) {
    pool.withdraw(block_hash(sequence, sequence.computed / kBlockTokens - 1));
  }
}

int Cache::reserve(Sequence& sequence, int tokens, int kept) {
  const auto grow = [&](BlockPool& pool, std::vector<BlockId>& table) {
    while (std::ssize(table) < blocks_for(tokens) && pool.available() > kept)
      table.push_back(pool.allocate());
    tokens = std::min(tokens, static_cast<int>(table.size()) * kBlockTokens);
  };
  grow(pools_.full, sequence.held.blocks);
  if (limits_.window > 0) grow(pools_.window, sequence.held.window_blocks);
  return tokens;
}

int Cache::end_chunk(Sequence& sequence, int end) {
  if (limits_.states == 0 || !limits_.prefix_caching) return end;
  for (const int stop : {sequence.held.branch, reusable_prompt(sequence)}) {
    if (stop <= sequence.computed || stop > end) continue;
    coming_states_.push_back(block_hash(sequence, stop / kBlockTokens - 1));
    return stop;
  }
  return end;
}

void Cache::describe(const Sequence& sequence, StepPlan& plan) const {
  Chunk& chunk = plan.chunks.back();
  chunk.state = sequence.held.state;
  if (limits_.window == 0) return;
  const std::span<const BlockId> live = live_window(sequence.held);
  chunk.window_table_offset = static_cast<int32_t>(plan.block_table.size());
  plan.block_table.insert(plan.block_table.end(), sequence.held.window_start, live.front());
  plan.block_table.insert(plan.block_table.end(), live.begin(), live.end());
}

void Cache::publish_blocks(Sequence& sequence) {
  if (!limits_.prefix_caching) return;
  Holdings& held = sequence.held;
  const int whole_blocks = std::min(sequence.computed, sequence.length()) / kBlockTokens;
  for (int& block = held.published_blocks; block < whole_blocks; ++block) {
    const Hash128 hash = block_hash(sequence, block);
    const bool holds_output = (block + 1) * kBlockTokens > sequence.prompt_length;
    pools_.full.publish(held.blocks[block], hash, holds_output);
    if (limits_.window > 0 && block >= held.window_start)
      pools_.window.publish(held.window_blocks[block], hash);
  }
}

void Cache::share(const Sequence& parent, Sequence& child) {
  child.block_hashes = parent.block_hashes;
  child.held = parent.held;
  child.held.passing_state.reset();
  for (const BlockId id : child.held.blocks) pools_.full.retain(id);
  for (const BlockId id : live_window(child.held)) pools_.window.retain(id);
  if (child.held.state != kNoState) pools_.state.retain(child.held.state);
}

void Cache::release(Sequence& sequence) {
  const Holdings held = std::exchange(sequence.held, {});
  for (const BlockId id : std::views::reverse(held.blocks)) pools_.full.release(id);
  for (const BlockId id : std::views::reverse(live_window(held))) pools_.window.release(id);
  if (held.state != kNoState) pools_.state.release(held.state);
}

void Cache::clear() {
  for (const CacheKind kind : kCacheKinds) pools_[kind].clear();
}

PerCache<int32_t> Cache::extents() const {
  return {pools_.full.extent(), pools_.window.extent(), pools_.state.extent()};
}

}  // namespace lockstep::sched
