#include "sched/scheduler.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <map>
#include <numeric>
#include <random>

#include "sched/drafting.h"

namespace lockstep::sched {
namespace {

const SamplingRules kRules{.vocab_size = 1000};

uint64_t hash_of(std::span<const TokenId> tokens) {
  return std::accumulate(tokens.begin(), tokens.end(), uint64_t{1}, hash_combine);
}

TokenId next_token(uint64_t state, int sample) { return hash_combine(state, sample) % 3; }

// A model whose KV entry and hidden state are a hash of all that a token has attended to, so any
// wrong, stale or missing entry changes every later token.
class HashingModel {
 public:
  std::vector<uint64_t> run(const StepPlan& plan) {
    cache_.resize(plan.block_extent);
    for (const auto [destination, source] : plan.copies) cache_.at(destination) = cache_.at(source);
    const auto slot = [&](const Chunk& chunk, int position) -> TokenId& {
      return cache_.at(plan.block_table.at(chunk.table_offset +
                                           position / kBlockTokens))[position % kBlockTokens];
    };
    for (const Chunk& chunk : plan.chunks) {
      for (int i = 0; i < chunk.rows; ++i)
        slot(chunk, chunk.position + i) = plan.tokens[chunk.first_row + i];
    }
    std::vector<uint64_t> hidden;
    for (const Chunk& chunk : plan.chunks) {
      uint64_t state = 1;
      for (int position = 0; position < chunk.position + chunk.rows; ++position) {
        state = hash_combine(state, slot(chunk, position));
        if (position >= chunk.position) hidden.push_back(state);
      }
    }
    return hidden;
  }

 private:
  std::vector<std::array<TokenId, kBlockTokens>> cache_;
};

struct TestRequest {
  std::vector<TokenId> prompt;
  SamplingParams params;
  std::vector<Sequence> samples;
  size_t scored = 0;
  int finished = 0;
  bool is_aborted = false;
};

// Drives a scheduler as a replica does, and checks every row that it asks for.
class Harness {
 public:
  explicit Harness(const Scheduler::Limits& limits, int drafts = 0)
      : scheduler(limits), limits_(limits), drafts_(drafts) {}

  void submit(std::vector<TokenId> prompt, const SamplingParams& params) {
    const RequestId id = requests.size();
    TestRequest& request = requests[id] = {std::move(prompt), params};
    const int max_length = static_cast<int>(request.prompt.size()) + params.max_tokens;
    for (int i = 0; i < params.n; ++i)
      request.samples.push_back(
          {id, i, SamplingState(kRules, request.params, i), false, max_length});
    scheduler.add(request.samples, request.prompt);
  }

  void step() {
    const Step step = scheduler.schedule();
    scheduler.pool().check_invariants();
    ASSERT_LE(std::ssize(step.plan.tokens), limits_.max_tokens);
    ASSERT_LE(std::ssize(step.plan.chunks), limits_.max_sequences);
    const std::vector<uint64_t> hidden = model_.run(step.plan);
    const Sequence* done = nullptr;
    for (size_t i = 0; i < step.owners.size(); ++i) {
      const SampleRow& row = step.plan.samples[i];
      Sequence* owner = step.owners[i];
      if (owner != done && !commit(*owner, row, hidden.at(row.source_row))) done = owner;
    }
    draft(step);
  }

  void run_to_end() {
    while (scheduler.has_work()) step();
    EXPECT_EQ(scheduler.pool().in_use(), 0);
    for (const auto& [id, request] : requests) {
      if (request.is_aborted) continue;
      EXPECT_EQ(request.finished, request.params.n);
      EXPECT_EQ(request.scored, request.params.prompt_logprobs ? request.prompt.size() - 1 : 0);
    }
  }

  Scheduler scheduler;
  std::map<RequestId, TestRequest> requests;

 private:
  // The drafter has a cache of its own, in the same blocks. One guess in three is right.
  void draft(const Step& step) {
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
  bool commit(Sequence& sequence, const SampleRow& row, uint64_t state) {
    TestRequest& request = requests.at(sequence.request);
    EXPECT_FALSE(request.is_aborted);
    if (row.scored != kNoToken) {
      ++request.scored;
      EXPECT_EQ(row.scored, request.prompt.at(request.scored));
      EXPECT_EQ(state, hash_of(std::span(request.prompt).first(request.scored)));
      return true;
    }
    EXPECT_EQ(state, hash_of(sequence.tokens));
    sequence.append(next_token(state, sequence.index));
    const bool was_drafted = scheduler.check_draft(sequence);
    if (sequence.length() == sequence.max_length) {
      EXPECT_FALSE(was_drafted);
      scheduler.finish(sequence);
      ++request.finished;
    }
    return was_drafted;
  }

  Scheduler::Limits limits_;
  int drafts_;
  HashingModel model_;
  HashingModel drafter_;
};

std::vector<TokenId> counting(int length, TokenId first = 0) {
  std::vector<TokenId> tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

RC_GTEST_PROP(Scheduler, EveryRowSeesExactlyItsOwnPast, (uint32_t seed)) {
  std::mt19937 random(seed);
  const auto up_to = [&](int limit) { return 1 + static_cast<int>(random() % limit); };
  Harness harness({.max_sequences = up_to(8),
                   .max_tokens = up_to(90),
                   .blocks = 4 + up_to(12),
                   .spare_blocks = up_to(4) - 1,
                   .prefix_caching = up_to(4) > 1},
                  up_to(5) - 1);
  for (int round = 0; round < 12; ++round) {
    // Few distinct prompts, so that many share a prefix.
    SamplingParams params{.n = up_to(5), .max_tokens = up_to(60)};
    if (up_to(4) == 1) params.prompt_logprobs = 0;
    harness.submit(counting(up_to(100), up_to(2)), params);
    for (int steps = up_to(20); steps > 0 && harness.scheduler.has_work(); --steps) harness.step();
    if (up_to(8) == 1) harness.scheduler.forget_kv();
    if (up_to(5) == 1) {
      const RequestId id = random() % harness.requests.size();
      harness.scheduler.remove(id);
      harness.requests.at(id).is_aborted = true;
    }
  }
  harness.run_to_end();
  RC_ASSERT_FALSE(testing::Test::HasFailure());
}

TEST(Scheduler, SamplesShareTheirPromptEvenWithoutThePrefixCache) {
  Harness harness({.max_sequences = 8, .max_tokens = 64, .blocks = 64, .prefix_caching = false});
  harness.submit(counting(100), {.n = 8, .max_tokens = 5});
  harness.run_to_end();
  EXPECT_EQ(harness.scheduler.counters().computed_tokens, 100 + 8 * 4);
  EXPECT_EQ(harness.scheduler.counters().prefill_chunks, 1);
  EXPECT_EQ(harness.scheduler.pool().peak_in_use(), 3 + 8);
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
  EXPECT_EQ(harness.requests.at(0).finished, 1);
  EXPECT_EQ(harness.scheduler.counters().preemptions, 1);
  harness.run_to_end();
}

TEST(Scheduler, IdlePrefixesDoNotGrowTheCache) {
  Harness harness({.max_sequences = 1, .max_tokens = 512, .blocks = 1000, .spare_blocks = 4});
  for (int i = 0; i < 50; ++i) harness.submit(counting(96, i), {.max_tokens = 1});
  harness.run_to_end();
  EXPECT_EQ(harness.scheduler.pool().extent(), 3 + 4);
}

}  // namespace
}  // namespace lockstep::sched
