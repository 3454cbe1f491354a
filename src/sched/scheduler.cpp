#include "sched/scheduler.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "base/range.h"

namespace lockstep::sched {
namespace {

int seats_of(const Sequence& sequence) { return 1 + static_cast<int>(sequence.followers.size()); }
int length_of(const Sequence& sequence) { return static_cast<int>(sequence.tokens.size()); }

void start(Sequence& sequence, std::span<const TokenId> prompt) {
  sequence.tokens.assign(prompt.begin(), prompt.end());
  sequence.prompt_length = length_of(sequence);
  sequence.sampling.start(prompt);
}

// Of all the tokens up to the end of a full block.
Hash128 block_hash(Sequence& sequence, size_t block) {
  std::vector<Hash128>& hashes = sequence.block_hashes;
  while (hashes.size() <= block) {
    const auto* tokens =
        reinterpret_cast<const char*>(&sequence.tokens[hashes.size() * kBlockTokens]);
    const Hash128 previous = hashes.empty() ? Hash128{} : hashes.back();
    hashes.push_back(hash_bytes({tokens, kBlockTokens * sizeof(TokenId)}, previous));
  }
  return hashes[block];
}

}  // namespace

void Scheduler::add(std::span<Sequence> samples, std::span<const TokenId> prompt) {
  samples.front().next_scored = samples.front().sampling.first_scored();
  // As many as can run at once follow one leader.
  for (size_t i = 0; i < samples.size(); ++i) {
    if (i % limits_.max_sequences == 0) {
      start(samples[i], prompt);
      waiting_.push_back(&samples[i]);
    } else {
      waiting_.back()->followers.push_back(&samples[i]);
    }
  }
}

Step Scheduler::schedule() {
  Step step;
  const auto has_budget = [&] { return std::ssize(step.plan.tokens) < limits_.max_tokens; };
  const int64_t earlier_preemptions = counters_.preemptions;
  size_t place = 0;
  while (place < running_.size() && has_budget() && make_room(*running_[place], step.plan)) {
    place = advance(place, step);
  }
  const bool is_short_of_blocks = counters_.preemptions > earlier_preemptions;
  while (!is_short_of_blocks && has_budget() && !waiting_.empty() && admit(*waiting_.front())) {
    running_.push_back(waiting_.front());
    waiting_.pop_front();
    advance(running_.size() - 1, step);
  }
  check_invariant(!step.plan.tokens.empty(), "every step makes progress");

  step.plan.block_extent = pool_.extent();
  ++counters_.steps;
  counters_.computed_tokens += std::ssize(step.plan.tokens);
  return step;
}

// Gives a running sequence a block of its own for its newest token. False if it was preempted.
bool Scheduler::make_room(Sequence& sequence, StepPlan& plan) {
  const size_t index = (length_of(sequence) - 1) / kBlockTokens;
  while (index == sequence.blocks.size() || pool_.users(sequence.blocks[index]) > 1) {
    if (pool_.available() == 0) {
      const bool is_youngest = running_.back() == &sequence;
      requeue_youngest();
      ++counters_.preemptions;
      if (is_youngest) return false;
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

void Scheduler::requeue_youngest() {
  Sequence& youngest = *running_.back();
  finish(youngest);
  waiting_.push_front(&youngest);
}

// Takes the blocks for all of the sequence's tokens at once, so that no prefill is left half done.
bool Scheduler::admit(Sequence& sequence) {
  if (seats_ + seats_of(sequence) > limits_.max_sequences) return false;
  std::vector<BlockId> blocks = find_cached(sequence);
  const int64_t total = ceil_div(length_of(sequence), kBlockTokens);
  const auto in_use =
      std::ranges::count_if(blocks, [&](BlockId id) { return pool_.users(id) > 0; });
  // Without some headroom the newcomer would be preempted on the next step.
  const int headroom = running_.empty() ? 0 : pool_.capacity() / 100;
  if (total - in_use + headroom > pool_.available()) return false;

  sequence.computed = static_cast<int>(blocks.size()) * kBlockTokens;
  for (const BlockId id : blocks) pool_.retain(id);
  while (std::ssize(blocks) < total) blocks.push_back(pool_.allocate());
  sequence.blocks = std::move(blocks);
  seats_ += seats_of(sequence);
  if (!sequence.cached_tokens) {
    sequence.cached_tokens = sequence.computed;
    if (sequence.index == 0) counters_.cached_tokens += sequence.computed;
  }
  return true;
}

std::vector<BlockId> Scheduler::find_cached(Sequence& sequence) const {
  // The cache has no hidden states, and the last token's is always needed.
  const size_t reusable = sequence.next_scored.value_or(length_of(sequence) - 1) / kBlockTokens;
  std::vector<BlockId> blocks;
  while (limits_.prefix_caching && blocks.size() < reusable) {
    const std::optional<BlockId> id = pool_.find(block_hash(sequence, blocks.size()));
    if (!id) break;
    blocks.push_back(*id);
  }
  return blocks;
}

// Plans the next chunk of running_[place]. Returns the place after it and after its new forks.
size_t Scheduler::advance(size_t place, Step& step) {
  Sequence& sequence = *running_[place];
  StepPlan& plan = step.plan;
  const auto first_row = static_cast<int32_t>(plan.tokens.size());
  const Chunk chunk{
      .first_row = first_row,
      .rows = std::min(length_of(sequence) - sequence.computed, limits_.max_tokens - first_row),
      .position = sequence.computed,
      .table_offset = static_cast<int32_t>(plan.block_table.size())};
  plan.chunks.push_back(chunk);
  std::ranges::copy(std::span(sequence.tokens).subspan(chunk.position, chunk.rows),
                    std::back_inserter(plan.tokens));
  plan.block_table.insert(plan.block_table.end(), sequence.blocks.begin(), sequence.blocks.end());
  sequence.computed += chunk.rows;

  // Later sequences of this very step may use these: each layer writes all KV before it reads any.
  const int full_blocks = limits_.prefix_caching ? sequence.computed / kBlockTokens : 0;
  for (int block = chunk.position / kBlockTokens; block < full_blocks; ++block) {
    pool_.publish(sequence.blocks[block], block_hash(sequence, block));
  }

  plan_scores(sequence, chunk, step);
  if (sequence.computed < length_of(sequence)) {
    ++counters_.prefill_chunks;
    return place + 1;
  }
  const std::vector<Sequence*> followers = std::exchange(sequence.followers, {});
  for (Sequence* follower : followers) fork(sequence, *follower);
  running_.insert(running_.begin() + place + 1, followers.begin(), followers.end());
  for (Sequence* drawing : std::span(running_).subspan(place, 1 + followers.size())) {
    const SampleRow row = drawing->sampling.plan_draw(chunk.first_row + chunk.rows - 1, plan);
    (drawing->has_processor ? plan.hosted_samples : plan.samples).push_back(row);
    (drawing->has_processor ? step.hosted_owners : step.owners).push_back(drawing);
  }
  return place + 1 + followers.size();
}

void Scheduler::plan_scores(Sequence& sequence, const Chunk& chunk, Step& step) {
  if (!sequence.next_scored) return;
  int& position = *sequence.next_scored;
  const int last = sequence.prompt_length - 1;
  for (; position < std::min(sequence.computed, last); ++position) {
    const int row = chunk.first_row + position - chunk.position;
    step.plan.samples.push_back(
        sequence.sampling.plan_score(row, sequence.tokens[position + 1], step.plan));
    step.owners.push_back(&sequence);
  }
  if (position == last) sequence.next_scored.reset();
}

void Scheduler::fork(const Sequence& leader, Sequence& follower) {
  start(follower, leader.tokens);
  follower.computed = leader.computed;
  follower.cached_tokens = leader.cached_tokens;
  follower.block_hashes = leader.block_hashes;
  follower.blocks = leader.blocks;
  for (const BlockId id : follower.blocks) pool_.retain(id);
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

void Scheduler::forget_kv() {
  while (!running_.empty()) requeue_youngest();
  pool_.clear();
}

void Scheduler::release_blocks(Sequence& sequence) {
  for (const BlockId id : std::views::reverse(sequence.blocks)) pool_.release(id);
  sequence.blocks.clear();
  sequence.computed = 0;
  seats_ -= seats_of(sequence);
}

}  // namespace lockstep::sched
