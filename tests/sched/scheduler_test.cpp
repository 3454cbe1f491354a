#include "sched/scheduler.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <deque>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include "sched/drafting.h"

namespace lockstep::sched {
namespace {

const SamplingRules kRules{.vocab_size = 1000};

constexpr int kTileTokens = 12;

// What the encoder makes of a row of a tile, whose one pixel is all that there is to it.
uint64_t encode(uint8_t pixel, int row, int32_t adapter) {
  return hash_combine(hash_combine(pixel, row), adapter);
}

// The state after each of a sequence's first tokens, worked out with no cache.
std::vector<uint64_t> states_of(const Sequence& sequence, size_t length) {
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
uint64_t hidden_after(const Sequence& sequence, size_t length, const Limits& limits) {
  const std::vector<uint64_t> states = states_of(sequence, length);
  const auto seen =
      std::span(states).subspan(first_key(static_cast<int>(length) - 1, limits.window));
  const uint64_t windowed =
      limits.window > 0 ? std::accumulate(seen.begin(), seen.end(), uint64_t{1}, hash_combine) : 0;
  return hash_combine(hash_combine(states.back(), windowed), limits.states > 0 ? states.back() : 0);
}

TokenId next_token(uint64_t state, int sample) { return hash_combine(state, sample) % 3; }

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

std::vector<TokenId> counting(int length, TokenId first = 0) {
  std::vector<TokenId> tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

// `count` tiles with a token between them, whose pixels count from `first_pixel`.
std::vector<ImageTile> tiles_from(int position, int count, uint64_t first_pixel) {
  std::vector<ImageTile> tiles;
  tiles.reserve(std::max(count, 0));
  for (int i = 0; i < count; ++i)
    tiles.push_back({position + i * (kTileTokens + 1), {first_pixel + i}});
  return tiles;
}

// A prompt that goes on from an earlier sample's tokens, and so may find their blocks in the cache.
std::vector<TokenId> next_turn(const TestRequest& earlier) {
  std::vector<TokenId> prompt = earlier.samples.front().tokens;
  prompt.resize(std::clamp<size_t>(prompt.size(), 1, 100));
  return prompt;
}

void run_random_job(uint32_t seed, bool runs_ahead, int stages = 1) {
  std::mt19937 random(seed);
  const auto up_to = [&](int limit) { return 1 + static_cast<int>(random() % limit); };
  Limits limits{.max_sequences = up_to(8),
                .max_tokens = up_to(90),
                .blocks = 4 + up_to(12),
                .spare_blocks = up_to(4) - 1,
                .prefix_caching = up_to(4) > 1,
                .tile_tokens = kTileTokens,
                .runs_ahead = runs_ahead,
                .stages = stages};
  if (up_to(2) == 1) {
    limits.window = up_to(70);
    limits.window_blocks = std::min(limits.blocks, blocks_in_window(limits.window) + up_to(8) - 1);
  }
  if (up_to(3) == 1) limits.states = limits.max_sequences + up_to(6) - 1;
  Harness harness(limits, runs_ahead || limits.states > 0 ? 0 : up_to(5) - 1);
  for (int round = 0; round < 12; ++round) {
    // Few distinct prompts, so that many share a prefix.
    SamplingParams params{.n = up_to(5), .max_tokens = up_to(60)};
    if (up_to(4) == 1) params.prompt_logprobs = 0;
    if (up_to(2) == 1) params.stop_token_ids = {7};
    if (up_to(8) == 1) params.frequency_penalty = 1;
    params.min_tokens = up_to(5) - 1;
    const std::vector<TokenId> prompt = round > 0 && up_to(3) == 1
                                            ? next_turn(harness.requests.at(round - 1))
                                            : counting(up_to(100), up_to(2));
    const int length = static_cast<int>(prompt.size());
    const int first_tile = up_to(2) * 5;
    const int tiles = up_to(2) == 1 ? 0 : (length - first_tile) / (kTileTokens + 1);
    harness.submit(prompt, params, tiles_from(first_tile, tiles, up_to(2)),
                   up_to(2) == 1 ? kNoAdapter : 0, seed % 2 == 0 ? 0 : up_to(3));
    for (int steps = up_to(20); steps > 0 && harness.scheduler.has_work(); --steps) harness.step();
    if (up_to(8) == 1) harness.forget();
    if (up_to(4) == 1) {
      TestRequest& request = harness.requests.at(random() % harness.requests.size());
      harness.drain();
      harness.scheduler.change_adapter(request.samples, up_to(2) - 1);
    }
    if (up_to(5) == 1) harness.abort(random() % harness.requests.size());
  }
  harness.run_to_end();
}

RC_GTEST_PROP(Scheduler, EveryRowSeesExactlyItsOwnPast, (uint32_t seed)) {
  run_random_job(seed, false);
  RC_ASSERT_FALSE(testing::Test::HasFailure());
}

RC_GTEST_PROP(Scheduler, EveryRowSeesExactlyItsOwnPastWithAStepInFlight, (uint32_t seed)) {
  run_random_job(seed, true);
  RC_ASSERT_FALSE(testing::Test::HasFailure());
}

RC_GTEST_PROP(Scheduler, EveryRowSeesExactlyItsOwnPastInAPipeline, (uint32_t seed)) {
  run_random_job(seed, false, 2 + static_cast<int>(seed / 2 % 3));
  RC_ASSERT_FALSE(testing::Test::HasFailure());
}

TEST(Scheduler, APipelineHasAnEvenShareOfTheDecodingInEachStage) {
  Harness harness({.max_sequences = 12, .max_tokens = 64, .blocks = 64, .stages = 3});
  harness.submit(counting(10), {.n = 12, .max_tokens = 21});
  harness.run_to_end();
  std::vector<int64_t> rows(1 + 3 * 20, 4);
  rows.front() = 10;
  EXPECT_EQ(harness.step_rows, rows);
  // Only while the pipeline fills are fewer than two steps ahead of a new one.
  EXPECT_EQ(harness.steps_ahead, 1 + 2 * (3 * 20 - 2));
}

TEST(Scheduler, OnePromptIsCutSoThatItsChunksFollowEachOtherThroughTheStages) {
  Harness harness({.max_sequences = 1, .max_tokens = 400, .blocks = 64, .stages = 2});
  harness.submit(counting(400), {.max_tokens = 1});
  harness.run_to_end();
  EXPECT_EQ(harness.step_rows, (std::vector<int64_t>{200, 101, 99}));
  EXPECT_EQ(harness.steps_ahead, 2);
}

TEST(Scheduler, TheQueueGoesByPriorityAndThenByArrival) {
  Harness harness({.max_sequences = 1, .max_tokens = 64, .blocks = 64});
  for (const int priority : {0, 2, -1, 0, -1})
    harness.submit(counting(3), {.max_tokens = 1}, {}, kNoAdapter, priority);
  for (const RequestId next : {2, 4, 0, 3, 1}) {
    EXPECT_TRUE(harness.requests.at(next).ended.empty());
    harness.step();
    EXPECT_FALSE(harness.requests.at(next).ended.empty());
  }
}

TEST(Scheduler, TheLeastUrgentIsPreemptedThoughItIsOldest) {
  Harness harness({.max_sequences = 8, .max_tokens = 64, .blocks = 3});
  harness.submit(counting(20), {.max_tokens = 40}, {}, kNoAdapter, /*priority=*/1);
  harness.step();
  harness.submit(counting(20, 1), {.max_tokens = 40});
  while (harness.requests.at(1).ended.empty()) harness.step();
  EXPECT_EQ(harness.scheduler.counters().preemptions, 1);
  EXPECT_EQ(harness.scheduler.counters().steps, 1 + 40);
  EXPECT_TRUE(harness.requests.at(0).ended.empty());
  harness.run_to_end();
}

TEST(Scheduler, RunningAheadAddsNoStepForASampleThatEndsByLength) {
  Harness harness({.max_sequences = 8, .max_tokens = 64, .blocks = 64, .runs_ahead = true});
  harness.submit(counting(100), {.n = 4, .max_tokens = 50});
  harness.run_to_end();
  EXPECT_EQ(harness.scheduler.counters().computed_tokens, 100 + 4 * 49);
  EXPECT_EQ(harness.scheduler.counters().steps, 51);
  EXPECT_EQ(harness.steps_ahead, 50);
}

TEST(Scheduler, APromptIsPlannedAheadOfAStepInWhichAllSamplesEnd) {
  Harness harness({.max_sequences = 8, .max_tokens = 64, .blocks = 64, .runs_ahead = true});
  for (int i = 0; i < 5; ++i) harness.submit(counting(64, i), {.max_tokens = 1});
  harness.run_to_end();
  EXPECT_EQ(harness.steps_ahead, 4);
}

TEST(Scheduler, SamplesShareTheirPromptEvenWithoutThePrefixCache) {
  Harness harness({.max_sequences = 8, .max_tokens = 64, .blocks = 64, .prefix_caching = false});
  harness.submit(counting(100), {.n = 8, .max_tokens = 5});
  harness.run_to_end();
  EXPECT_EQ(harness.scheduler.counters().computed_tokens, 100 + 8 * 4);
  EXPECT_EQ(harness.scheduler.counters().prefill_chunks, 1);
  EXPECT_EQ(harness.pool().peak_in_use(), 3 + 8);
}

TEST(Scheduler, APrefixIsSharedWithinAStepAndAfterItsRequestHasEnded) {
  Harness harness({.max_sequences = 8, .max_tokens = 512, .blocks = 64});
  harness.submit(counting(70), {.max_tokens = 1});
  harness.submit(counting(80), {.max_tokens = 1});
  harness.run_to_end();
  EXPECT_EQ(harness.scheduler.counters().steps, 1);
  EXPECT_EQ(harness.scheduler.counters().cached_tokens, 64);
  harness.submit(counting(64), {.max_tokens = 1});
  harness.run_to_end();
  EXPECT_EQ(harness.scheduler.counters().cached_tokens, 64 + 32);
}

TEST(Scheduler, ATileIsEncodedOnceForAllSamplesAndChunks) {
  for (const bool prefix_caching : {false, true}) {
    Harness harness({.max_sequences = 8,
                     .max_tokens = 7,
                     .blocks = 99,
                     .prefix_caching = prefix_caching,
                     .tile_tokens = kTileTokens});
    for (int i = 0; i < 2; ++i)
      harness.submit(counting(680), {.n = 8, .max_tokens = 2}, tiles_from(3, 50, 0));
    harness.run_to_end();
    EXPECT_EQ(harness.scheduler.counters().encoded_tiles, prefix_caching ? 50 : 100);
  }
}

TEST(Scheduler, APrefixIsSharedUpToTheFirstTileThatDiffers) {
  Harness harness(
      {.max_sequences = 8, .max_tokens = 512, .blocks = 64, .tile_tokens = kTileTokens});
  std::vector<ImageTile> tiles = tiles_from(0, 7, 0);
  harness.submit(counting(100), {.max_tokens = 1}, tiles);
  tiles[5].hash.low = 99;
  harness.submit(counting(100), {.max_tokens = 1}, tiles);
  harness.run_to_end();
  EXPECT_EQ(harness.scheduler.counters().cached_tokens, 64);
  EXPECT_EQ(harness.scheduler.counters().encoded_tiles, 7 + 1);
}

TEST(Scheduler, AStepOfManyCutTilesHasASlotForEach) {
  constexpr int kRequests = 100;
  Harness harness({.max_sequences = kRequests,
                   .max_tokens = 2 * kRequests,
                   .blocks = 999,
                   .spare_blocks = 999,
                   .tile_tokens = kTileTokens});
  // The second time, each prompt is cached up to the last row of its tile.
  for (int round = 0; round < 2; ++round) {
    for (int i = 0; i < kRequests; ++i)
      harness.submit(counting(34), {.max_tokens = 1}, tiles_from(33 - kTileTokens, 1, i));
    harness.run_to_end();
  }
  EXPECT_EQ(harness.scheduler.counters().cached_tokens, kRequests * kBlockTokens);
}

TEST(Scheduler, EachAcceptedDraftSavesAStep) {
  Harness harness({.max_sequences = 8, .max_tokens = 512, .blocks = 64}, 3);
  harness.submit(counting(10), {.max_tokens = 200});
  harness.run_to_end();
  const Scheduler::Counters& counters = harness.scheduler.counters();
  EXPECT_GT(counters.accepted_drafts, 0);
  EXPECT_GT(counters.rejected_drafts, 0);
  EXPECT_EQ(counters.steps + counters.accepted_drafts, 200);
}

TEST(Drafting, LooksUpTheLongestMatchAndThenTheLatest) {
  using Tokens = std::vector<TokenId>;
  EXPECT_EQ(look_up_drafts(Tokens{1, 2, 3, 7, 9, 2, 3, 8, 1, 2, 3}, 2), (Tokens{7, 9}));
  EXPECT_EQ(look_up_drafts(Tokens{2, 3, 7, 2, 3, 8, 2, 3}, 1), (Tokens{8}));
  EXPECT_EQ(look_up_drafts(Tokens{4, 5, 4, 5}, 3), (Tokens{4, 5, 4}));
  EXPECT_EQ(look_up_drafts(Tokens{1, 3, 2, 3}, 3), Tokens());
  EXPECT_EQ(look_up_drafts(Tokens{1}, 3), Tokens());
}

TEST(Scheduler, TheYoungestIsPreempted) {
  Harness harness({.max_sequences = 8, .max_tokens = 512, .blocks = 2});
  harness.submit(counting(30), {.max_tokens = 20});
  harness.submit(counting(30, 1), {.max_tokens = 20});
  for (int i = 0; i < 20; ++i) harness.step();
  EXPECT_EQ(harness.requests.at(0).ended.size(), 1);
  EXPECT_EQ(harness.scheduler.counters().preemptions, 1);
  harness.run_to_end();
}

TEST(Scheduler, IdlePrefixesDoNotGrowTheCache) {
  Harness harness({.max_sequences = 1, .max_tokens = 512, .blocks = 1000, .spare_blocks = 4});
  for (int i = 0; i < 50; ++i) harness.submit(counting(96, i), {.max_tokens = 1});
  harness.run_to_end();
  EXPECT_EQ(harness.pool().extent(), 3 + 4);
}

TEST(Cache, AWindowsBlocksStopGrowingPastIt) {
  Harness harness(
      {.max_sequences = 1, .max_tokens = 32, .blocks = 99, .window = 40, .window_blocks = 99});
  harness.submit(counting(200), {.max_tokens = 200});
  harness.run_to_end();
  EXPECT_EQ(harness.pool(CacheKind::kWindow).extent(), blocks_in_window(40));
  EXPECT_EQ(harness.pool().peak_in_use(), 13);
}

Limits roomy_limits(int window, int states) {
  return {.max_sequences = 8,
          .max_tokens = 512,
          .blocks = 99,
          .spare_blocks = 99,
          .window = window,
          .window_blocks = window > 0 ? 99 : 0,
          .states = states};
}

TEST(Cache, ANextTurnFindsTheLastWholeBlockInEveryKindOfLayer) {
  for (const Limits& limits : {roomy_limits(40, 0), roomy_limits(0, 8), roomy_limits(40, 8)}) {
    Harness harness(limits);
    harness.submit(counting(70), {.max_tokens = 100});
    harness.run_to_end();
    harness.submit(harness.requests.at(0).samples[0].tokens, {.max_tokens = 1});
    harness.submit(counting(70), {.max_tokens = 1});
    harness.run_to_end();
    EXPECT_EQ(harness.requests.at(1).samples[0].cached_tokens, 160);
    EXPECT_EQ(harness.requests.at(2).samples[0].cached_tokens, 64);
  }
}

TEST(Cache, EqualPromptsThatComeTogetherShareOneState) {
  Harness harness(roomy_limits(0, 16));
  for (const TokenId first : {0, 0, 0, 500, 500})
    harness.submit(counting(70, first), {.max_tokens = 2});
  harness.run_to_end();
  EXPECT_EQ(harness.scheduler.counters().cached_tokens, 3 * 64);
  EXPECT_EQ(harness.scheduler.counters().steps, 3);
}

TEST(Cache, AStateIsKeptWhereTwoPromptsHaveParted) {
  Harness harness(roomy_limits(0, 16));
  for (const TokenId tail : {200, 400, 600}) {
    std::vector<TokenId> prompt = counting(70);
    std::ranges::copy(counting(70, tail), std::back_inserter(prompt));
    harness.submit(prompt, {.max_tokens = 1});
  }
  harness.run_to_end();
  EXPECT_EQ(harness.requests.at(1).samples[0].cached_tokens, 0);
  EXPECT_EQ(harness.requests.at(2).samples[0].cached_tokens, 64);
}

TEST(BlockPool, GrowsOnceAPromptHasGoneOnFromAnOutput) {
  for (const bool holds_output : {false, true}) {
    BlockPool pool(/*capacity=*/10, /*spare=*/1);
    for (uint64_t hash = 0; hash < 20; ++hash) {
      const BlockId id = pool.allocate();
      pool.publish(id, {hash}, holds_output);
      pool.note_hit(id);
      pool.release(id);
    }
    EXPECT_EQ(pool.extent(), holds_output ? 10 : 2);
  }
}

}  // namespace
}  // namespace lockstep::sched
