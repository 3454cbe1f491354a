#include "sched/scheduler.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "base/range.h"

namespace lockstep::sched {
namespace {

int sequences_in(const Sequence& sequence) { return 1 + static_cast<int>(sequence.forks.size()); }

bool is_more_urgent(const Sequence* a, const Sequence* b) { return a->priority < b->priority; }

size_t newest_block(const Sequence& sequence) {
  return (sequence.planned_length() - 1) / kBlockTokens;
}

void start(Sequence& sequence, std::span<const TokenId> prompt) {
  sequence.tokens.assign(prompt.begin(), prompt.end());
  sequence.prompt_length = sequence.length();
  sequence.sampling.start(prompt);
}

Hash128 salt_of(const Sequence& sequence) {
  const auto [low, high] = sequence.cache_salt;
  return {low + static_cast<uint64_t>(sequence.adapter - kNoAdapter), high};
}

template <typename T>
Hash128 hash_more(Hash128 previous, std::span<const T> items) {
  static_assert(std::has_unique_object_representations_v<T>);
  return hash_bytes({reinterpret_cast<const char*>(items.data()), items.size_bytes()}, previous);
}

Hash128 hash_more(Hash128 previous, const ImageTile& tile, uint64_t number) {
  return hash_more<uint64_t>(previous, std::array{tile.hash.low, tile.hash.high, number});
}

}  // namespace

Scheduler::Scheduler(const Limits& limits)
    : limits_(limits),
      pool_(limits.blocks, limits.spare_blocks),
      tiles_(limits.tile_tokens, ImageTilePool::slots_for(limits.tile_tokens, limits.max_tokens,
                                                          limits.max_sequences)) {}

void Scheduler::add(std::span<Sequence> samples, std::span<const TokenId> prompt) {
  samples.front().next_scored = samples.front().sampling.first_scored();
  // One sample computes the prompt, and as many others as can run beside it fork from that one.
  Sequence* parent = nullptr;
  for (size_t i = 0; i < samples.size(); ++i) {
    if (i % limits_.max_sequences == 0) {
      parent = &samples[i];
      start(*parent, prompt);
      waiting_.insert(std::ranges::upper_bound(waiting_, parent, is_more_urgent), parent);
    } else {
      parent->forks.push_back(&samples[i]);
    }
  }
}

ScheduledStep Scheduler::schedule() {
  ScheduledStep step;
  step.plan.defers_masks = limits_.runs_ahead;
  const auto has_budget = [&] { return std::ssize(step.plan.tokens) < limits_.max_tokens; };
  const int64_t earlier_preemptions = counters_.preemptions;
  size_t place = 0;
  while (place < running_.size() && has_budget()) {
    if (running_[place]->is_ending()) {
      ++place;
    } else if (make_room(*running_[place], step.plan)) {
      place = advance(place, step);
    }
  }
  const bool is_short_of_blocks = counters_.preemptions > earlier_preemptions;
  while (!is_short_of_blocks && has_budget() && !waiting_.empty() && admit(*waiting_.front())) {
    running_.push_back(waiting_.front());
    waiting_.pop_front();
    advance(running_.size() - 1, step);
  }
  check_invariant(!step.plan.tokens.empty(), "every step makes progress");
  if (!std::ranges::is_sorted(running_, is_more_urgent))
    std::ranges::stable_sort(running_, is_more_urgent);

  tiles_.end_step(step.plan);
  step.plan.block_extent = pool_.extent();
  step.plan.is_mostly_prefill =
      2 * (step.owners.size() + step.processor_owners.size()) < step.plan.tokens.size();
  ++counters_.steps;
  counters_.encoded_tiles += std::ssize(step.plan.tiles);
  counters_.computed_tokens += std::ssize(step.plan.tokens);
  return step;
}

bool Scheduler::can_plan_ahead() {
  if (!limits_.runs_ahead) return false;
  int going_on = 0;
  int new_blocks = 0;
  for (const Sequence* sequence : running_) {
    if (sequence->is_ending()) continue;
    const bool needs_token = sequence->has_processor || sequence->sampling.needs_every_token();
    if (needs_token && sequence->awaited > 0) return false;
    ++going_on;
    new_blocks += needs_block(*sequence) ? 1 : 0;
  }
  if (going_on > 0) return new_blocks <= pool_.available();
  if (waiting_.empty()) return false;
  Sequence& next = *waiting_.front();
  return has_room_for(next) && fits(next, find_cached(next));
}

void Scheduler::note_token(Sequence& sequence) {
  if (!limits_.runs_ahead) return;
  --sequence.awaited;
  // A step in flight that computes this token may have filled a block.
  if (sequence.awaited > 0) publish_blocks(sequence);
}

bool Scheduler::needs_block(const Sequence& sequence) const {
  const size_t index = newest_block(sequence);
  return index == sequence.blocks.size() || pool_.users(sequence.blocks[index]) > 1;
}

// Gives a running sequence a block of its own for its newest token. False if it was preempted.
bool Scheduler::make_room(Sequence& sequence, StepPlan& plan) {
  const size_t index = newest_block(sequence);
  while (needs_block(sequence)) {
    if (pool_.available() == 0) {
      const bool is_last = running_.back() == &sequence;
      requeue(*running_.back());
      ++counters_.preemptions;
      if (is_last) return false;
    } else if (index == sequence.blocks.size()) {
      sequence.blocks.push_back(pool_.allocate());
    } else {
      // The prompt's last block is shared with the other samples until each writes to it.
      const BlockId shared = std::exchange(sequence.blocks[index], pool_.allocate());
      plan.copies.push_back({sequence.blocks[index], shared});
      pool_.release(shared);
    }
  }
  return true;
}

void Scheduler::requeue(Sequence& sequence) {
  check_invariant(sequence.awaited == 0, "no token is on its way to a sequence that waits");
  finish(sequence);
  waiting_.insert(std::ranges::lower_bound(waiting_, &sequence, is_more_urgent), &sequence);
}

bool Scheduler::has_room_for(const Sequence& sequence) const {
  return running_sequences_ + sequences_in(sequence) <= limits_.max_sequences;
}

bool Scheduler::fits(const Sequence& sequence, std::span<const BlockId> cached) const {
  const auto in_use =
      std::ranges::count_if(cached, [&](BlockId id) { return pool_.users(id) > 0; });
  // Without some headroom the newcomer would be preempted on the next step.
  const int headroom = running_.empty() ? 0 : pool_.capacity() / 100;
  return ceil_div(sequence.length(), kBlockTokens) - in_use + headroom <= pool_.available();
}

// Takes the blocks for all of the sequence's tokens at once, so that no prefill is left half done.
bool Scheduler::admit(Sequence& sequence) {
  if (!has_room_for(sequence)) return false;
  std::vector<BlockId> blocks = find_cached(sequence);
  if (!fits(sequence, blocks)) return false;

  const int64_t total = ceil_div(sequence.length(), kBlockTokens);
  sequence.computed = static_cast<int>(blocks.size()) * kBlockTokens;
  for (const BlockId id : blocks) pool_.retain(id);
  while (std::ssize(blocks) < total) blocks.push_back(pool_.allocate());
  sequence.blocks = std::move(blocks);
  sequence.published_blocks = sequence.computed / kBlockTokens;
  running_sequences_ += sequences_in(sequence);
  if (!sequence.cached_tokens) {
    sequence.cached_tokens = sequence.computed;
    for (int block = 0; block < sequence.published_blocks; ++block)
      pool_.note_hit(sequence.blocks[block]);
    if (sequence.index == 0) counters_.cached_tokens += sequence.computed;
  }
  return true;
}

std::vector<BlockId> Scheduler::find_cached(Sequence& sequence) const {
  // The cache holds KV but no hidden states. So the last token, and any token that is to be scored,
  // must be computed again.
  const size_t reusable = sequence.next_scored.value_or(sequence.length() - 1) / kBlockTokens;
  std::vector<BlockId> blocks;
  while (limits_.prefix_caching && blocks.size() < reusable) {
    const std::optional<BlockId> id = pool_.find(block_hash(sequence, blocks.size()));
    if (!id) break;
    blocks.push_back(*id);
  }
  return blocks;
}

// The hash of all that a full block's KV depends on: the tokens and images up to its end, the
// adapter and the cache salt.
Hash128 Scheduler::block_hash(Sequence& sequence, size_t block) const {
  std::vector<Hash128>& hashes = sequence.block_hashes;
  while (hashes.size() <= block) {
    const int begin = static_cast<int>(hashes.size()) * kBlockTokens;
    Hash128 hash = hashes.empty() ? salt_of(sequence) : hashes.back();
    hash = hash_more<TokenId>(hash, std::span(sequence.tokens).subspan(begin, kBlockTokens));
    for (const ImageTile& tile :
         tiles_within(sequence.tiles, limits_.tile_tokens, begin, begin + kBlockTokens)) {
      hash = hash_more(hash, tile, tile.position);
    }
    hashes.push_back(hash);
  }
  return hashes[block];
}

// The prefix cache finds a block by its tokens, so a block is published only once the host has seen
// them all.
void Scheduler::publish_blocks(Sequence& sequence) {
  if (!limits_.prefix_caching) return;
  const int full_blocks = std::min(sequence.computed, sequence.length()) / kBlockTokens;
  for (int& block = sequence.published_blocks; block < full_blocks; ++block) {
    const bool holds_output = (block + 1) * kBlockTokens > sequence.prompt_length;
    pool_.publish(sequence.blocks[block], block_hash(sequence, block), holds_output);
  }
}

// Plans the next chunk of running_[place]. Returns the place after it and after its new forks.
size_t Scheduler::advance(size_t place, ScheduledStep& step) {
  Sequence& sequence = *running_[place];
  const Chunk chunk = plan_chunk(place, step.plan);
  step.chunk_owners.push_back(&sequence);
  plan_tiles(sequence, chunk, step);

  // Later sequences in this same step may already use these blocks, because each layer writes all
  // of its KV before it reads any.
  publish_blocks(sequence);

  plan_scores(sequence, chunk, step);
  if (sequence.computed < sequence.length()) {
    ++counters_.prefill_chunks;
    return place + 1;
  }
  const std::vector<Sequence*> forks = std::exchange(sequence.forks, {});
  for (Sequence* child : forks) fork(sequence, *child);
  running_.insert(running_.begin() + place + 1, forks.begin(), forks.end());
  for (Sequence* drawing : std::span(running_).subspan(place, 1 + forks.size())) {
    plan_draws(*drawing, chunk.first_row + sequence.computed - chunk.position - 1, step);
  }
  return place + 1 + forks.size();
}

// Drafts take only the rows and blocks that no running sequence needs.
Chunk Scheduler::plan_chunk(size_t place, StepPlan& plan) {
  Sequence& sequence = *running_[place];
  const int budget = limits_.max_tokens - static_cast<int>(plan.tokens.size());
  const int rows = std::min(sequence.planned_length() - sequence.computed, budget);
  if (!sequence.drafts.empty()) {
    const int spare_rows = std::max(budget - static_cast<int>(running_.size() - place), 0);
    const int wanted = std::min(static_cast<int>(sequence.drafts.size()), spare_rows);
    const int room = reserve(sequence, sequence.length() + wanted) - sequence.length();
    sequence.drafts.resize(std::min(wanted, room));
  }
  const TokenId unseen = token_in_slot(sequence.slot);
  const std::span<const TokenId> tokens = sequence.tokens;
  plan.add_chunk(
      sequence.awaited > 0 ? std::span(&unseen, 1) : tokens.subspan(sequence.computed, rows),
      sequence.computed, sequence.blocks);
  plan.tokens.insert(plan.tokens.end(), sequence.drafts.begin(), sequence.drafts.end());
  plan.chunks.back().rows += static_cast<int32_t>(sequence.drafts.size());
  plan.chunks.back().adapter = sequence.adapter;
  sequence.computed += rows;
  return plan.chunks.back();
}

void Scheduler::plan_tiles(const Sequence& sequence, const Chunk& chunk, ScheduledStep& step) {
  // Without the prefix cache, no request gains by another's work.
  const uint64_t scope = limits_.prefix_caching ? 0 : sequence.request;
  for (const ImageTile& tile : tiles_within(sequence.tiles, limits_.tile_tokens, chunk.position,
                                            chunk.position + chunk.rows)) {
    if (tiles_.place(tile, hash_more(salt_of(sequence), tile, scope), chunk, step.plan))
      step.tile_owners.push_back(
          {sequence.request, static_cast<size_t>(&tile - sequence.tiles.data())});
  }
}

void Scheduler::plan_draws(Sequence& sequence, int row, ScheduledStep& step) {
  if (limits_.runs_ahead && sequence.slot == kNoSlot) sequence.slot = take_slot();
  const auto add = [&](const SamplingState& sampling) {
    SampleRow sample = sampling.plan_draw(row++, step.plan, sequence.awaited > 0);
    sample.slot = sequence.slot;
    sample.adapter = sequence.adapter;
    (sequence.has_processor ? step.plan.processor_samples : step.plan.samples).push_back(sample);
    (sequence.has_processor ? step.processor_owners : step.owners).push_back(&sequence);
  };
  add(sequence.sampling);
  if (limits_.runs_ahead) ++sequence.awaited;
  if (sequence.drafts.empty()) return;
  SamplingState supposed = sequence.sampling;
  for (const TokenId draft : sequence.drafts) {
    supposed.append(draft);
    add(supposed);
  }
}

// Only a running sequence has a slot, so every slot is below max_sequences.
int32_t Scheduler::take_slot() {
  if (free_slots_.empty()) return slot_extent_++;
  const int32_t slot = free_slots_.back();
  free_slots_.pop_back();
  return slot;
}

bool Scheduler::check_draft(Sequence& sequence) {
  std::vector<TokenId>& drafts = sequence.drafts;
  if (drafts.empty() || drafts.front() != sequence.tokens.back()) {
    counters_.rejected_drafts += std::ssize(drafts);
    drafts.clear();
    return false;
  }
  drafts.erase(drafts.begin());
  ++counters_.accepted_drafts;
  ++sequence.computed;
  return true;
}

int Scheduler::reserve(Sequence& sequence, int tokens) {
  const auto room = [&] { return static_cast<int>(sequence.blocks.size()) * kBlockTokens; };
  while (room() < tokens && pool_.available() >= std::ssize(running_)) {
    sequence.blocks.push_back(pool_.allocate());
  }
  return room();
}

void Scheduler::plan_scores(Sequence& sequence, const Chunk& chunk, ScheduledStep& step) {
  if (!sequence.next_scored) return;
  int& position = *sequence.next_scored;
  const int last = sequence.prompt_length - 1;
  for (; position < std::min(sequence.computed, last); ++position) {
    const int row = chunk.first_row + position - chunk.position;
    step.plan.samples.push_back(
        sequence.sampling.plan_score(row, sequence.tokens[position + 1], step.plan));
    step.plan.samples.back().adapter = sequence.adapter;
    step.owners.push_back(&sequence);
  }
  if (position == last) sequence.next_scored.reset();
}

void Scheduler::fork(const Sequence& parent, Sequence& child) {
  start(child, parent.tokens);
  child.computed = parent.computed;
  child.cached_tokens = parent.cached_tokens;
  child.block_hashes = parent.block_hashes;
  child.published_blocks = parent.published_blocks;
  child.blocks = parent.blocks;
  for (const BlockId id : child.blocks) pool_.retain(id);
}

void Scheduler::finish(Sequence& sequence) {
  std::erase(running_, &sequence);
  release_blocks(sequence);
}

void Scheduler::remove(RequestId request) {
  const auto belongs = [request](const Sequence* s) { return s->request == request; };
  for (Sequence* sequence : running_) {
    if (belongs(sequence)) release_blocks(*sequence);
  }
  std::erase_if(running_, belongs);
  std::erase_if(waiting_, belongs);
}

void Scheduler::change_adapter(std::span<Sequence> samples, int32_t adapter) {
  for (size_t place = running_.size(); place-- > 0;) {
    if (running_[place]->request == samples.front().request) requeue(*running_[place]);
  }
  for (Sequence& sequence : samples) {
    sequence.adapter = adapter;
    sequence.block_hashes.clear();
  }
}

void Scheduler::forget_kv() {
  while (!running_.empty()) requeue(*running_.back());
  pool_.clear();
  tiles_.clear();
}

void Scheduler::release_blocks(Sequence& sequence) {
  for (const BlockId id : std::views::reverse(sequence.blocks)) pool_.release(id);
  sequence.blocks.clear();
  sequence.drafts.clear();
  sequence.computed = sequence.published_blocks = sequence.awaited = 0;
  if (sequence.slot != kNoSlot) free_slots_.push_back(std::exchange(sequence.slot, kNoSlot));
  running_sequences_ -= sequences_in(sequence);
}

}  // namespace lockstep::sched
