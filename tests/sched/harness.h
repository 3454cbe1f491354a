#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <numeric>
#include <set>

#include "sched/drafting.h"
#include "sched/scheduler.h"

/// Runs a scheduler against a model in which any wrong entry of a cache shows.
namespace lockstep::sched {

inline const SamplingRules kRules{.vocab_size = 1000};

inline constexpr int kTileTokens = 12;

// What the encoder makes of a row of a tile, whose one pixel is all that there is to it.
inline uint64_t encode(uint8_t pixel, int row, int32_t adapter) {
  return hash_combine(hash_combine(pixel, row), adapter);
}

// The state after each of a sequence's first tokens, worked out with no cache.
inline std::vector<uint64_t> states_of(const Sequence& sequence, size_t length) {
  std::vector<uint64_t> inputs(sequence.tokens.begin(), sequence.tokens.end());
  for (const ImageTile& tile : sequence.tiles) {
    for (int row = 0; row < kTileTokens; ++row)
      inputs.at(tile.position + row) = encode(tile.hash.low, row, sequence.adapter);
  }
  inputs.resize(length);
  uint64_t state = 1;
  for (uint64_t& input : inputs)
    input = state = hash_combine(state, hash_combine(input, sequence.adapter));
  return inputs;
}

// The model's hidden state, which joins those of all its kinds of layer.
inline uint64_t hidden_after(const Sequence& sequence, size_t length, const Limits& limits) {
  const std::vector<uint64_t> states = states_of(sequence, length);
  const auto seen =
      std::span(states).subspan(first_key(static_cast<int>(length) - 1, limits.window));
  const uint64_t windowed =
      limits.window > 0 ? std::accumulate(seen.begin(), seen.end(), uint64_t{1}, hash_combine) : 0;
  return hash_combine(hash_combine(states.back(), windowed), limits.states > 0 ? states.back() : 0);
}

inline TokenId next_token(uint64_t state, int sample) { return hash_combine(state, sample) % 3; }

// A model whose KV entry and hidden state are a hash of all that a token has attended to, so any
// wrong, stale or missing entry changes every later token.
class HashingModel {
 public:
  explicit HashingModel(int window = 0) : window_(window) {}

  void forget_tiles() { tile_rows_.clear(); }

  /// Draws the token of a row, keeps it in the row's slot, and returns the random number.
  double draw(const SampleRow& row, TokenId token) {
    const double place = row.place(slots_.data());
    row.keep(token, slots_.data());
    return place;
  }

  std::vector<uint64_t> run(const StepPlan& plan) {
    for (const CacheKind kind : kCacheKinds) {
      caches_[kind].resize(plan.extents[kind]);
      for (const auto [destination, source] : plan.copies[kind])
        caches_[kind].at(destination) = caches_[kind].at(source);
    }
    const auto slot = [&](const Chunk& chunk, int position) -> uint64_t& {
      return entry(plan, chunk, position, 0);
    };
    for (const ImageTileInput& tile : plan.tiles) {
      for (int row = 0; row < kTileTokens; ++row)
        tile_rows_[tile.slot * kTileTokens + row] = encode(tile.pixels.at(0), row, tile.adapter);
    }
    for (const Chunk& chunk : plan.chunks) {
      for (int i = 0; i < chunk.rows; ++i)
        slot(chunk, chunk.position + i) =
            hash_combine(input(plan, chunk.first_row + i), chunk.adapter);
    }
    std::vector<uint64_t> hidden;
    for (const Chunk& chunk : plan.chunks) {
      uint64_t state = 1;
      for (int position = 0; position < chunk.position + chunk.rows; ++position) {
        state = hash_combine(state, slot(chunk, position));
        if (position >= chunk.position) hidden.push_back(state);
      }
    }
    const std::vector<uint64_t> windowed = attend_to_window(plan, hidden);
    const std::vector<uint64_t> recurrent = recur(plan);
    for (size_t row = 0; row < hidden.size(); ++row)
      hidden[row] = hash_combine(hash_combine(hidden[row], windowed[row]), recurrent[row]);
    return hidden;
  }

 private:
  uint64_t& entry(const StepPlan& plan, const Chunk& chunk, int position, int window) {
    const int32_t block = plan.block_table.at(chunk.table_for(window) + position / kBlockTokens);
    return (window > 0 ? caches_.window : caches_.full).at(block)[position % kBlockTokens];
  }

  // A later layer, whose keys depend on all earlier tokens.
  std::vector<uint64_t> attend_to_window(const StepPlan& plan, const std::vector<uint64_t>& keys) {
    std::vector<uint64_t> seen(keys.size(), window_ > 0 ? 1 : 0);
    if (window_ == 0) return seen;
    for (const Chunk& chunk : plan.chunks) {
      for (int i = 0; i < chunk.rows; ++i)
        entry(plan, chunk, chunk.position + i, window_) = keys[chunk.first_row + i];
    }
    for (const Chunk& chunk : plan.chunks) {
      for (int i = 0; i < chunk.rows; ++i) {
        uint64_t& own = seen[chunk.first_row + i];
        for (int key = first_key(chunk.position + i, window_); key <= chunk.position + i; ++key)
          own = hash_combine(own, entry(plan, chunk, key, window_));
      }
    }
    return seen;
  }

  std::vector<uint64_t> recur(const StepPlan& plan) {
    std::vector<uint64_t> states(plan.tokens.size());
    std::set<int32_t> slots;
    for (const Chunk& chunk : plan.chunks) {
      if (chunk.state == kNoState) continue;
      EXPECT_TRUE(slots.insert(chunk.state).second);
      uint64_t& state = caches_.state.at(chunk.state)[0];
      if (chunk.position == 0) state = 1;
      for (int row = chunk.first_row; row < chunk.first_row + chunk.rows; ++row)
        states[row] = state = hash_combine(state, hash_combine(input(plan, row), chunk.adapter));
    }
    return states;
  }

  uint64_t input(const StepPlan& plan, int row) const {
    const bool is_token =
        plan.is_draft || plan.source_rows.empty() || plan.source_rows.at(row) == kNoRow;
    return is_token ? resolve_token(plan.tokens[row], slots_.data())
                    : tile_rows_.at(plan.source_rows[row]);
  }

  int window_;
  PerCache<std::vector<std::array<uint64_t, kBlockTokens>>> caches_;
  std::map<int32_t, uint64_t> tile_rows_;
  std::array<TokenSlot, 8> slots_;
};

struct TestRequest {
  std::vector<TokenId> prompt;
  SamplingParams params;
  std::vector<ImageTile> tiles;
  std::vector<Sequence> samples;
  size_t scored = 0;
  bool is_aborted = false;
  std::set<int> ended;
};

// Drives a scheduler as a replica does, and checks every row that it asks for.
class Harness {
 public:
  explicit Harness(const Scheduler::Limits& limits, int drafts = 0)
      : scheduler(limits), limits_(limits), drafts_(drafts), model_(limits.window) {}

  const BlockPool& pool(CacheKind kind = CacheKind::kFull) const {
    return scheduler.cache().pool(kind);
  }

  void submit(std::vector<TokenId> prompt, const SamplingParams& params,
              std::vector<ImageTile> tiles = {}, int32_t adapter = kNoAdapter,
              int64_t priority = 0) {
    const RequestId id = requests.size();
    TestRequest& request = requests[id] = {std::move(prompt), params, std::move(tiles)};
    const int max_length = static_cast<int>(request.prompt.size()) + params.max_tokens;
    for (int i = 0; i < params.n; ++i)
      request.samples.push_back({id, i, SamplingState(kRules, request.params, i), false, max_length,
                                 adapter, request.tiles});
    for (Sequence& sample : request.samples) sample.priority = priority;
    scheduler.add(request.samples, request.prompt);
  }

  void step() {
    while (!in_flight_.empty() && !scheduler.can_plan_ahead()) collect();
    if (!scheduler.has_work()) return;
    steps_ahead += std::ssize(in_flight_);
    ScheduledStep step = scheduler.schedule();
    step_rows.push_back(std::ssize(step.plan.tokens));
    for (size_t i = 0; i < step.tile_owners.size(); ++i) {
      const auto [request, tile] = step.tile_owners[i];
      step.plan.tiles.at(i).pixels.push_back(requests.at(request).tiles.at(tile).hash.low);
    }
    for (const CacheKind kind : kCacheKinds) pool(kind).check_invariants();
    ASSERT_LE(std::ssize(step.plan.tokens), limits_.max_tokens);
    ASSERT_LE(std::ssize(step.plan.chunks), limits_.max_sequences);
    const std::vector<uint64_t> hidden = model_.run(step.plan);
    std::vector<Draw> draws;
    std::set<int32_t> slots;
    for (size_t i = 0; i < step.owners.size(); ++i) {
      const SampleRow& row = step.plan.samples[i];
      ASSERT_LT(row.slot, limits_.max_sequences);
      ASSERT_TRUE(row.slot == kNoSlot || slots.insert(row.slot).second);
      const uint64_t state = hidden.at(row.source_row);
      draws.push_back({state, model_.draw(row, next_token(state, step.owners[i]->index))});
    }
    in_flight_.push_back({std::move(step), std::move(draws)});
    if (std::ssize(in_flight_) == limits_.steps_in_flight()) collect();
  }

  void drain() {
    while (!in_flight_.empty()) collect();
  }

  void abort(RequestId id) {
    scheduler.remove(id);
    requests.at(id).is_aborted = true;
  }

  void forget() {
    drain();
    scheduler.forget_kv();
    model_.forget_tiles();
  }

  void run_to_end() {
    while (scheduler.has_work()) step();
    drain();
    for (const CacheKind kind : kCacheKinds) EXPECT_EQ(pool(kind).in_use(), 0);
    for (const auto& [id, request] : requests) {
      if (request.is_aborted) continue;
      EXPECT_EQ(std::ssize(request.ended), request.params.n);
      EXPECT_EQ(request.scored, request.params.prompt_logprobs ? request.prompt.size() - 1 : 0);
    }
  }

  Scheduler scheduler;
  std::map<RequestId, TestRequest> requests;
  int64_t steps_ahead = 0;
  std::vector<int64_t> step_rows;

 private:
  struct Draw {
    uint64_t state;
    double place;
  };

  void collect() {
    const auto [step, draws] = std::move(in_flight_.front());
    in_flight_.pop_front();
    const Sequence* done = nullptr;
    for (size_t i = 0; i < step.owners.size(); ++i) {
      Sequence* owner = step.owners[i];
      if (owner != done && !commit(*owner, step.plan, step.plan.samples[i], draws[i])) done = owner;
    }
    draft(step);
  }

  // The row must be the one that the host would plan now, with all earlier tokens known.
  static void expect_timely(const Sequence& sequence, const StepPlan& plan, const SampleRow& row,
                            double place) {
    StepPlan timely;
    EXPECT_EQ(place, sequence.sampling.plan_draw(0, timely).uniform);
    ASSERT_EQ(row.adjustments, std::ssize(timely.adjustments));
    for (int i = 0; i < row.adjustments; ++i)
      EXPECT_EQ(plan.adjustments[row.first_adjustment + i].penalty, timely.adjustments[i].penalty);
  }

  // The drafter has a cache of its own, in the same blocks. One guess in three is right.
  void draft(const ScheduledStep& step) {
    if (limits_.stages > 1) return draft_by_lookup(step, drafts_);
    DraftPasses passes(scheduler, step);
    size_t rows_before = step.plan.tokens.size();
    for (int pass = 0; pass < drafts_; ++pass) {
      const StepPlan plan = passes.plan_next();
      const std::vector<uint64_t> hidden = drafter_.run(plan);
      for (const size_t source : plan.source_rows) ASSERT_LT(source, rows_before);
      rows_before = hidden.size();
      std::vector<SampleResult> results;
      results.reserve(plan.samples.size());
      for (const SampleRow& row : plan.samples)
        results.push_back({next_token(hidden.at(row.source_row), 0)});
      passes.take(results);
    }
  }

  // Returns whether the sequence's next row holds.
  bool commit(Sequence& sequence, const StepPlan& plan, const SampleRow& row, Draw draw) {
    TestRequest& request = requests.at(sequence.request);
    if (request.is_aborted || request.ended.contains(sequence.index)) {
      EXPECT_TRUE(limits_.runs_ahead || (limits_.stages > 1 && request.is_aborted));
      EXPECT_TRUE(request.is_aborted || sequence.length() < sequence.max_length);
      return false;
    }
    const uint64_t state = draw.state;
    EXPECT_EQ(row.adapter, sequence.adapter);
    if (row.scored != kNoToken) {
      ++request.scored;
      EXPECT_EQ(row.scored, request.prompt.at(request.scored));
      EXPECT_EQ(state, hidden_after(sequence, request.scored, limits_));
      return true;
    }
    EXPECT_EQ(state, hidden_after(sequence, sequence.tokens.size(), limits_));
    expect_timely(sequence, plan, row, draw.place);
    sequence.append(next_token(state, sequence.index));
    const bool is_full = sequence.length() == sequence.max_length;
    const bool has_ended = is_full || (!request.params.stop_token_ids.empty() && state % 11 == 0);
    if (!has_ended) scheduler.note_token(sequence);
    const bool was_drafted = scheduler.check_draft(sequence);
    EXPECT_FALSE(is_full && was_drafted);
    if (has_ended) {
      scheduler.finish(sequence);
      request.ended.insert(sequence.index);
    }
    return was_drafted && !has_ended;
  }

  Scheduler::Limits limits_;
  int drafts_;
  HashingModel model_;
  HashingModel drafter_;
  std::deque<std::pair<ScheduledStep, std::vector<Draw>>> in_flight_;
};

inline std::vector<TokenId> counting(int length, TokenId first = 0) {
  std::vector<TokenId> tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

}  // namespace lockstep::sched
