#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "base/hash.h"
#include "sched/draft_index.h"
#include "sched/rollout_history.h"

namespace lockstep::sched {
namespace {

using Text = std::vector<TokenId>;

Text random_text(std::mt19937& random, int length, int vocabulary) {
  Text text(length);
  for (TokenId& token : text) token = static_cast<TokenId>(random() % vocabulary);
  return text;
}

// What followed the longest of the index's n-grams that has come up before, found by search.
Text followers_of(std::span<const TokenId> text) {
  Text longest;
  for (const size_t length : DraftContext::kLengths) {
    Text followers;
    for (size_t end = length; end < text.size(); ++end) {
      if (std::ranges::equal(text.subspan(end - length, length), text.last(length)))
        followers.push_back(text[end]);
    }
    if (!followers.empty()) longest = followers;
  }
  return longest;
}

TEST(DraftIndex, GuessesTheMajorityAfterTheLongestMatch) {
  for (int seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    const Text text = random_text(random, 150, 2 + seed);
    DraftIndex index;
    DraftContext context;
    for (size_t length = 1; length <= text.size(); ++length) {
      index.add(context, std::span(text).subspan(length - 1, 1));
      const Text followers = followers_of(std::span(text).first(length));
      const TokenId guess = index.guess(context).token;
      ASSERT_EQ(guess == kNoToken, followers.empty());
      ASSERT_TRUE(followers.empty() || std::ranges::count(followers, guess) > 0);
      for (const TokenId token : followers) {
        const bool is_majority = 2 * std::ranges::count(followers, token) > std::ssize(followers);
        ASSERT_TRUE(!is_majority || token == guess);
      }
    }
  }
}

TEST(DraftIndex, PrefersTheOutputWithTheSameSeed) {
  const Text prompt{1, 2, 3};
  DraftIndex index;
  for (const int seed : {0, 1, 2}) {
    DraftContext context(prompt, seed);
    index.add(context, Text{seed == 0 ? 7 : 8});
  }
  const Guess twin = index.guess({prompt, 0});
  EXPECT_EQ(twin.token, 7);
  for (const auto seed : {std::optional<int64_t>(), std::optional<int64_t>(3)}) {
    const Guess stranger = index.guess({prompt, seed});
    EXPECT_EQ(stranger.token, 8);
    EXPECT_LT(stranger.kind, twin.kind);
  }
}

TEST(DraftIndex, StopsGrowingAndGoesOnGuessing) {
  std::mt19937 random(1);
  DraftIndex index;
  DraftContext context;
  index.add(context, random_text(random, 150'000, 1 << 20));
  EXPECT_EQ(index.slots(), DraftIndex::kMostSlots);
  index.add(context, Text{1, 2, 3, 1, 2});
  EXPECT_EQ(index.guess(context).token, 3);
}

TEST(RolloutHistory, KeepsTheNewestOfEachSeedWithinItsLimits) {
  RolloutHistory history;
  history.add(1, 5, Text{1});
  history.add(1, std::nullopt, Text{2});
  history.add(1, 5, Text{3});
  ASSERT_EQ(history.find(1).size(), 2);
  EXPECT_EQ(history.find(1).back().tokens, Text{3});
  EXPECT_TRUE(history.find(2).empty());

  for (int seed = 0; seed < 100; ++seed) history.add(1, seed, Text{seed});
  ASSERT_EQ(history.find(1).size(), RolloutHistory::kMostRollouts);
  EXPECT_EQ(history.find(1).back().tokens, Text{99});
  history.add(1, 0, Text(2 * RolloutHistory::kMostTokens));
  ASSERT_EQ(history.find(1).size(), 1);
  EXPECT_EQ(history.find(1).back().tokens.size(), RolloutHistory::kMostTokens);
}

constexpr int64_t kHistoryBudget = 1 << 20;

// Returns how many of the prompts were found. The budget holds about 250.
int visit_prompts(RolloutHistory& history, int first, int count) {
  const Text output(1000);
  int found = 0;
  for (int prompt = first; prompt < first + count; ++prompt) {
    found += history.find(mix_bits(prompt)).empty() ? 0 : 1;
    history.add(mix_bits(prompt), 0, output);
    EXPECT_LE(history.bytes(), kHistoryBudget);
  }
  return found;
}

TEST(RolloutHistory, FindsAllOfASmallEpochAndAShareOfALargeOne) {
  for (const int prompts : {200, 500, 2500, 5000}) {
    RolloutHistory history(kHistoryBudget);
    EXPECT_EQ(visit_prompts(history, 0, prompts), 0);
    for (int epoch = 1; epoch < 4; ++epoch)
      EXPECT_GE(visit_prompts(history, 0, prompts), prompts == 200 ? 200 : 100) << prompts;
  }
}

TEST(RolloutHistory, ANewDataSetPushesOutAnOldOne) {
  RolloutHistory history(kHistoryBudget);
  visit_prompts(history, 200, 50'000);
  for (int epoch = 0; epoch < 100; ++epoch) visit_prompts(history, 0, 200);
  EXPECT_EQ(visit_prompts(history, 0, 200), 200);
}

}  // namespace
}  // namespace lockstep::sched
