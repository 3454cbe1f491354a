#include "sched/moving.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace lockstep::sched {
namespace {

// About SmolLM2's.
constexpr MoveRules kCpu{{.free_rows = 16, .kv_token = 1e-4, .heads_per_kv = 3}, 256};
constexpr MoveRules kGpu{{.free_rows = 128, .kv_token = 1e-4, .heads_per_kv = 3}, 256};

std::vector<Progress> group_of(int n, int prompt, int generated, int remaining) {
  std::vector<Progress> samples(n);
  for (int index = 0; index < n; ++index)
    samples[index] = {1, index, prompt, generated, remaining, remaining, 0, true};
  return samples;
}

TEST(Moving, HalfOfManyLongSamplesMove) {
  EXPECT_EQ(choose_moves(group_of(64, 100, 10, 1000), kCpu).size(), 32);
  EXPECT_EQ(choose_moves(group_of(8, 100, 10, 8000), kGpu).size(), 4) << "for their KV";
}

TEST(Moving, EachIdleReplicaTakesItsShare) {
  MoveRules rules = kCpu;
  rules.idle_replicas = 3;
  EXPECT_EQ(choose_moves(group_of(64, 100, 10, 1000), rules).size(), 16);
}

TEST(Moving, NothingMovesWhereItCannotPay) {
  EXPECT_TRUE(choose_moves(group_of(1, 100, 10, 8000), kCpu).empty()) << "alone";
  EXPECT_TRUE(choose_moves(group_of(64, 100, 1000, 20), kCpu).empty()) << "nearly finished";
  EXPECT_TRUE(choose_moves(group_of(8, 100, 10, 200), kGpu).empty()) << "one step for all";
  EXPECT_TRUE(choose_moves(group_of(32, 8000, 10, 200), kCpu).empty()) << "a long prompt";
}

TEST(Moving, APromptCountsForEachSampleThatCannotShareIt) {
  MoveRules rules = kCpu;
  rules.shares_prompts = false;
  EXPECT_FALSE(choose_moves(group_of(64, 1000, 10, 100), kCpu).empty());
  EXPECT_TRUE(choose_moves(group_of(64, 1000, 10, 100), rules).empty());
}

TEST(Moving, ALengthIsKnownOnlyIfNothingCanStopTheSample) {
  EXPECT_EQ(expect_remaining({.ignore_eos = true}, 10, 1000), 990);
  EXPECT_EQ(expect_remaining({.stop = {"x"}, .ignore_eos = true}, 10, 1000), 20);
  EXPECT_EQ(expect_remaining({.min_tokens = 500}, 10, 1000), 490);
  EXPECT_EQ(expect_remaining({}, 900, 1000), 100);
}

// Runs the samples step by step, where choose_moves() only has a formula.
double time_of(std::vector<Progress> samples, const StepCosts& costs) {
  double time = 0;
  while (!samples.empty()) {
    time += std::max(1.0, static_cast<double>(samples.size()) / costs.free_rows);
    for (Progress& sample : samples) {
      time += (sample.prompt + sample.generated++) * costs.kv_token;
      --sample.remaining;
    }
    std::erase_if(samples, [](const Progress& sample) { return sample.remaining == 0; });
  }
  return time;
}

TEST(Moving, AMoveOfSamplesWithKnownLengthsEndsThemSooner) {
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  int moves = 0;
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<Progress> kept(up_to(80));
    const int age = up_to(1000);
    for (size_t i = 0; i < kept.size(); ++i) {
      const int remaining = up_to(600);
      kept[i] = {i, 0, up_to(200), up_to(age), remaining, remaining, 0, up_to(8) > 1};
    }
    const double unmoved = time_of(kept, kCpu.costs);
    const std::vector<Progress> moved = choose_moves(kept, kCpu);
    if (moved.empty()) continue;
    ++moves;
    double recomputing = 0;
    for (const Progress& sample : moved) {
      EXPECT_TRUE(sample.may_move);
      recomputing += (sample.prompt + sample.generated) / kCpu.costs.free_rows;
      std::erase_if(kept, [&](const Progress& one) { return one.request == sample.request; });
    }
    EXPECT_LT(std::max(time_of(kept, kCpu.costs), recomputing + time_of(moved, kCpu.costs)),
              unmoved)
        << "trial " << trial;
  }
  EXPECT_GT(moves, 50);
}

}  // namespace
}  // namespace lockstep::sched
