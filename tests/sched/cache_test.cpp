#include "sched/cache.h"

#include "sched/harness.h"

namespace lockstep::sched {
namespace {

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
