#include "sched/scheduler.h"

#include <rapidcheck/gtest.h>

#include <random>

#include "sched/harness.h"

namespace lockstep::sched {
namespace {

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

}  // namespace
}  // namespace lockstep::sched
