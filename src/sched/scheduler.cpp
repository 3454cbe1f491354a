#include "sched/scheduler.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/range.h"

namespace lockstep::sched {
namespace {

int sequences_in(const Sequence& sequence) { return 1 + static_cast<int>(sequence.forks.size()); }

bool is_more_urgent(const Sequence* a, const Sequence* b) { return a->priority < b->priority; }

void start(Sequence& sequence, std::span<const TokenId> prompt) {
  sequence.tokens.assign(prompt.begin(), prompt.end());
  sequence.prompt_length = sequence.length();
  sequence.sampling.start(prompt);
}

}  // namespace

Scheduler::Scheduler(const Limits& limits)
    : limits_(limits),
      cache_(limits),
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
      waiting_.push_back(*parent);
    } else {
      parent->forks.push_back(&samples[i]);
    }
  }
}

void Scheduler::resume(Sequence& sample, std::span<const TokenId> prompt,
                       std::span<const TokenId> output) {
  start(sample, prompt);
  for (const TokenId token : output) sample.append(token);
  sample.cached_tokens = 0;  // Its prompt has been counted where it began.
  waiting_.push_back(sample);
}

void Scheduler::withdraw(Sequence& sample) {
  if (!waiting_.erase(sample)) finish(sample);
}

ScheduledStep Scheduler::schedule() {
  ScheduledStep step;
  step.plan.defers_masks = limits_.runs_ahead;
  cache_.begin_step(running_);
  budget_ = choose_budget();
  const int64_t earlier_preemptions = counters_.preemptions;
  size_t place = 0;
  while (place < running_.size() && has_budget(step.plan)) {
    Sequence& sequence = *running_[place];
    const bool is_decoding = sequence.pending_rows() == 1;
    if (!can_go_on(sequence) || (is_decoding && budget_.decoding == 0)) {
      ++place;
    } else if (make_room(sequence, step.plan)) {
      if (is_decoding) --budget_.decoding;
      place = advance(place, step);
    }
  }
  if (counters_.preemptions == earlier_preemptions) admit_waiting(step);
  check_invariant(!step.plan.tokens.empty(), "every step makes progress");
  if (!std::ranges::is_sorted(running_, is_more_urgent))
    std::ranges::stable_sort(running_, is_more_urgent);

  tiles_.end_step(step.plan);
  step.plan.extents = cache_.extents();
  step.plan.is_mostly_prefill =
      2 * (step.owners.size() + step.processor_owners.size()) < step.plan.tokens.size();
  ++counters_.steps;
  counters_.encoded_tiles += std::ssize(step.plan.tiles);
  counters_.computed_tokens += std::ssize(step.plan.tokens);
  return step;
}

bool Scheduler::can_go_on(const Sequence& sequence) const {
  return limits_.runs_ahead ? !sequence.is_ending() : sequence.awaited == 0;
}

std::vector<Sequence*> Scheduler::going_on() const {
  std::vector<Sequence*> sequences = running_;
  std::erase_if(sequences, [this](const Sequence* sequence) { return !can_go_on(*sequence); });
  return sequences;
}

// A pipeline is as slow as its largest micro-batch, so they must be even.
Scheduler::Budget Scheduler::choose_budget() const {
  // Each step reads all of a stage's weights, which too small a chunk does not repay.
  constexpr int kMostCuts = 4;
  const Budget whole{limits_.max_tokens, limits_.max_sequences};
  if (limits_.stages == 1) return whole;
  // A step that calls a logits processor or preempts is alone in the pipeline.
  const std::vector<Sequence*> ready = going_on();
  if (std::ranges::any_of(ready, &Sequence::has_processor) || !cache_.has_room_for_next(ready))
    return whole;
  const auto decoding = static_cast<int>(ceil_div(std::ssize(running_), limits_.stages));
  const int64_t prefill = ceil_div(count_prefill_rows(), limits_.stages);
  if (prefill == 0) return {whole.tokens, decoding};
  const int64_t tokens =
      std::clamp<int64_t>(decoding + prefill, ceil_div(whole.tokens, kMostCuts), whole.tokens);
  return {static_cast<int>(tokens), decoding};
}

// It stops at enough to fill every stage.
int64_t Scheduler::count_prefill_rows() const {
  int64_t rows = 0;
  for (const Sequence* sequence : running_) {
    if (sequence->pending_rows() > 1) rows += sequence->pending_rows();
  }
  for (const Sequence* sequence : waiting_.in_order()) {
    if (rows >= int64_t{limits_.stages} * limits_.max_tokens || !has_room_for(*sequence)) break;
    rows += sequence->length();
  }
  return rows;
}

bool Scheduler::can_plan_ahead() {
  if (limits_.steps_in_flight() == 1) return false;
  const std::vector<Sequence*> ready = going_on();
  for (const Sequence* sequence : ready) {
    const bool needs_token = sequence->has_processor || sequence->sampling.needs_every_token();
    if (needs_token && sequence->awaited > 0) return false;
  }
  if (!ready.empty()) return cache_.has_room_for_next(ready);
  if (waiting_.empty()) return false;
  cache_.begin_step(running_);  // It may change which prefix is found.
  Sequence& next = waiting_.front();
  return has_room_for(next) && cache_.fits(next, cache_.find_prefix(next));
}

void Scheduler::note_token(Sequence& sequence) {
  if (sequence.awaited == 0) return;
  --sequence.awaited;
  // A step in flight that computes this token may have filled a block.
  if (sequence.awaited > 0) cache_.publish_blocks(sequence);
}

// Preempts the last running sequences until there is room. False if this one was among them.
bool Scheduler::make_room(Sequence& sequence, StepPlan& plan) {
  while (!cache_.make_room(sequence, plan)) {
    const bool is_last = running_.back() == &sequence;
    requeue(*running_.back());
    ++counters_.preemptions;
    if (is_last) return false;
  }
  return true;
}

void Scheduler::requeue(Sequence& sequence) {
  check_invariant(sequence.awaited == 0, "no token is on its way to a sequence that waits");
  finish(sequence);
  waiting_.push_front(sequence);
}

bool Scheduler::has_room_for(const Sequence& sequence) const {
  return running_sequences_ + sequences_in(sequence) <= limits_.max_sequences;
}

// A sequence whose prefix will be longer in the next step waits for that, and lets others pass.
void Scheduler::admit_waiting(ScheduledStep& step) {
  int passed = 0;
  const auto waiting = waiting_.in_order();
  auto next = waiting.begin();
  while (next != waiting.end() && has_budget(step.plan) && passed < limits_.max_sequences) {
    Sequence& sequence = **next++;
    if (!has_room_for(sequence)) return;
    const Cache::Prefix prefix = cache_.find_prefix(sequence);
    if (cache_.will_grow(sequence, prefix)) {
      ++passed;
      continue;
    }
    if (!cache_.fits(sequence, prefix)) return;
    waiting_.erase(sequence);
    admit(sequence, prefix, step.plan);
    advance(running_.size() - 1, step);
  }
}

void Scheduler::admit(Sequence& sequence, const Cache::Prefix& prefix, StepPlan& plan) {
  cache_.admit(sequence, prefix);
  const bool has_room = cache_.make_room(sequence, plan);
  check_invariant(has_room, "a sequence that fits has room for its next token");
  running_.push_back(&sequence);
  running_sequences_ += sequences_in(sequence);
  if (sequence.cached_tokens) return;
  sequence.cached_tokens = sequence.computed;
  if (sequence.index == 0) counters_.cached_tokens += sequence.computed;
}

// Plans the next chunk of running_[place]. Returns the place after it and after its new forks.
size_t Scheduler::advance(size_t place, ScheduledStep& step) {
  Sequence& sequence = *running_[place];
  const Chunk chunk = plan_chunk(place, step.plan);
  step.chunk_owners.push_back(&sequence);
  plan_tiles(sequence, chunk, step);

  // Later sequences in this same step may already use these blocks, because each layer writes all
  // of its KV before it reads any.
  cache_.publish_blocks(sequence);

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
  const int budget = budget_.tokens - static_cast<int>(plan.tokens.size());
  const int wanted_end = std::min(sequence.planned_length(), sequence.computed + budget);
  const int rows = cache_.end_chunk(sequence, reserve(sequence, wanted_end)) - sequence.computed;
  if (!sequence.drafts.empty()) {
    const int spare_rows = std::max(budget - static_cast<int>(running_.size() - place), 0);
    const int wanted = std::min(static_cast<int>(sequence.drafts.size()), spare_rows);
    sequence.drafts.resize(reserve(sequence, sequence.length() + wanted) - sequence.length());
  }
  const TokenId unseen = token_in_slot(sequence.slot);
  const std::span<const TokenId> tokens = sequence.tokens;
  plan.add_chunk(
      sequence.awaited > 0 ? std::span(&unseen, 1) : tokens.subspan(sequence.computed, rows),
      sequence.computed, sequence.held.blocks);
  cache_.describe(sequence, plan);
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
    if (tiles_.place(tile, hash_tile(salt_of(sequence), tile, scope), chunk, step.plan))
      step.tile_owners.push_back(
          {sequence.request, static_cast<size_t>(&tile - sequence.tiles.data())});
  }
}

void Scheduler::plan_draws(Sequence& sequence, int row, ScheduledStep& step) {
  if (limits_.runs_ahead && sequence.slot == kNoSlot) sequence.slot = take_slot();
  const bool follows_slot = sequence.awaited > 0;
  const auto add = [&](const SamplingState& sampling) {
    SampleRow sample = sampling.plan_draw(row++, step.plan, follows_slot);
    sample.slot = sequence.slot;
    sample.adapter = sequence.adapter;
    (sequence.has_processor ? step.plan.processor_samples : step.plan.samples).push_back(sample);
    (sequence.has_processor ? step.processor_owners : step.owners).push_back(&sequence);
  };
  add(sequence.sampling);
  if (limits_.steps_in_flight() > 1) ++sequence.awaited;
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
  return cache_.reserve(sequence, tokens, static_cast<int>(running_.size()) - 1);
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
  cache_.share(parent, child);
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
  waiting_.erase(request);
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
  cache_.clear();
  tiles_.clear();
}

void Scheduler::release_blocks(Sequence& sequence) {
  cache_.release(sequence);
  sequence.drafts.clear();
  sequence.computed = sequence.awaited = 0;
  if (sequence.slot != kNoSlot) free_slots_.push_back(std::exchange(sequence.slot, kNoSlot));
  running_sequences_ -= sequences_in(sequence);
}

}  // namespace lockstep::sched
