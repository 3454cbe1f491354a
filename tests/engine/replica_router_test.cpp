#include "engine/requests/replica_router.h"

#include <gtest/gtest.h>

#include "lockstep/plugin/batch.h"

namespace lockstep::engine {
namespace {

class RouterTest : public testing::Test {
 protected:
  void submit(RequestId id, int samples, size_t prompt_tokens = 1) {
    router_.submit(
        {.id = id, .prompt = std::vector<TokenId>(prompt_tokens), .params = {.n = samples}});
  }

  std::string sent_;
  ReplicaRouter router_{
      2, {.samples = 4, .prompt_tokens = 100}, [this](int replica, const worker::Command& command) {
        const auto* abort = std::get_if<worker::Abort>(&command);
        const RequestId id = abort != nullptr ? abort->id : std::get<worker::Submit>(command).id;
        sent_ += fmt::format("{}{}>{} ", abort != nullptr ? "abort " : "", id, replica);
      }};
};

TEST_F(RouterTest, HoldsRequestsUntilAnyReplicaHasRoom) {
  for (RequestId id = 1; id <= 4; ++id) submit(id, 4);
  EXPECT_EQ(sent_, "1>0 2>1 ");
  router_.take_report({.replica = 1, .ended_samples = 1});
  EXPECT_EQ(sent_, "1>0 2>1 3>1 ");
  router_.take_report({.replica = 1, .ended_samples = 6});
  EXPECT_EQ(sent_, "1>0 2>1 3>1 4>1 ");
  EXPECT_EQ(router_.requests_per_replica(), (std::vector<int64_t>{1, 3}));
}

TEST_F(RouterTest, APromptThatFillsTheCacheLeavesNoRoom) {
  submit(1, 1, 100);
  submit(2, 4);
  submit(3, 1);
  EXPECT_EQ(sent_, "1>0 2>1 ");
  router_.take_report({.replica = 0,
                       .outputs = {{.id = 1, .status = RequestStatus::kFinished}},
                       .ended_samples = 1});
  EXPECT_EQ(sent_, "1>0 2>1 3>0 ");
}

TEST_F(RouterTest, TheMostUrgentGoesFirstUnlessItIsHeld) {
  submit(1, 4);
  submit(2, 4);
  router_.hold_from(6);
  RequestId id = 3;
  for (const int priority : {1, 0, 0, -1})
    router_.submit({.id = id++, .prompt = {0}, .params = {.n = 4}, .priority = priority});
  router_.take_report({.replica = 0, .ended_samples = 4});
  router_.hold_from(std::nullopt);
  router_.take_report({.replica = 0, .ended_samples = 16});
  EXPECT_EQ(sent_, "1>0 2>1 4>0 6>0 5>0 3>0 ");
}

TEST_F(RouterTest, AnAbortFollowsItsRequest) {
  for (RequestId id = 1; id <= 3; ++id) submit(id, 4);
  router_.abort({2});
  router_.abort({3});
  router_.abort({99});
  EXPECT_EQ(sent_, "1>0 2>1 abort 2>1 3>0 abort 3>0 ");
}

class MovingRouterTest : public testing::Test {
 protected:
  using Outputs = std::vector<RequestOutput>;

  MovingRouterTest() {
    router_.submit(request_);
    router_.take_report({.stats = {.steps = 1}});
  }

  /// Replica 0 gives the second of its two samples away. Returns the new part.
  RequestId hand_over(Outputs outputs = {}) {
    EXPECT_TRUE(router_.awaits_samples());
    delivered_ = router_.take_report({.outputs = std::move(outputs),
                                      .ended_samples = 1,
                                      .handovers = {{{request_, {{1, {7}}}}}}});
    EXPECT_FALSE(router_.awaits_samples());
    return last_sent<worker::Handover>(1).request.id;
  }

  template <typename Kind>
  const Kind& last_sent(int replica) {
    return std::get<Kind>(sent_[replica].back());
  }

  const worker::Submit request_{.id = 1, .prompt = {0}, .params = {.n = 2}};
  std::map<int, std::vector<worker::Command>> sent_;
  Outputs delivered_;
  ReplicaRouter router_{2,
                        {.samples = 4, .prompt_tokens = 100, .cached_tokens = 64 * kBlockTokens},
                        [this](int replica, worker::Command command) {
                          sent_[replica].push_back(std::move(command));
                        },
                        sched::StepCosts()};
};

TEST_F(MovingRouterTest, AsksAgainOnlyAfterAnAnswerAndSomeSteps) {
  router_.take_report({.stats = {.steps = 100}});
  router_.take_report({.stats = {.steps = 100}, .handovers = std::vector<worker::Handover>()});
  router_.take_report({.stats = {.steps = 101}});
  EXPECT_EQ(sent_[0].size(), 2);
  router_.take_report({.stats = {.steps = 200}});
  EXPECT_EQ(sent_[0].size(), 3);
}

TEST_F(MovingRouterTest, APartThatFailsTakesTheOthersWithIt) {
  const RequestId part = hand_over({{.id = 1, .outputs = {{0, "a"}, {1, "b"}}}});
  EXPECT_TRUE(delivered_.empty());
  const RequestOutput failed{
      .id = part, .status = RequestStatus::kFailed, .error = "NaN", .outputs = {{1, "c"}}};
  EXPECT_TRUE(router_.take_report({.replica = 1, .outputs = {failed}, .ended_samples = 1}).empty());
  EXPECT_EQ(last_sent<worker::Abort>(0).error, "NaN");

  // The abort comes too late for the first part.
  const RequestOutput finished{.id = 1, .status = RequestStatus::kFinished, .outputs = {{0, "d"}}};
  const RequestOutput last = router_.take_report({.outputs = {finished}, .ended_samples = 2}).at(0);
  EXPECT_EQ(std::tie(last.id, last.status, last.error),
            std::tuple(request_.id, RequestStatus::kFailed, "NaN"));
  EXPECT_TRUE(last.outputs == (std::vector<CompletionOutput>{{0, "ad"}, {1, "bc"}}));
  EXPECT_EQ(router_.unfinished_samples(), 0);
  EXPECT_EQ(router_.requests_per_replica(), (std::vector<int64_t>{1, 0}));
}

TEST_F(MovingRouterTest, ATurnFollowsASampleThatHasMoved) {
  std::vector<TokenId> tokens(2 * kBlockTokens, 7);
  const RequestOutput rest{
      .id = hand_over(),
      .status = RequestStatus::kFinished,
      .outputs = {{.index = 1, .token_ids = tokens, .finish_reason = FinishReason::kStop}}};
  router_.take_report({.replica = 1, .outputs = {rest}, .ended_samples = 1});
  router_.submit({.id = 2, .prompt = {5}, .params = {.n = 3}});
  tokens.insert(tokens.begin(), {0, 7});
  router_.submit({.id = 3, .prompt = tokens});
  EXPECT_EQ(last_sent<worker::Submit>(1).id, 3) << "though it is the busier";
}

/// Each letter of a text stands for a block of tokens.
class AffinityTest : public testing::Test {
 protected:
  static std::vector<TokenId> tokens_of(std::string_view text) {
    std::vector<TokenId> tokens;
    for (const char letter : text) tokens.insert(tokens.end(), kBlockTokens, letter);
    return tokens;
  }

  /// The replica that gets it at once, or -1.
  int submit(std::string_view prompt, const std::string& salt = "") {
    router_.submit({.id = ++last_id_, .prompt = tokens_of(prompt), .cache_salt = salt});
    return replicas_.contains(last_id_) ? replicas_[last_id_] : -1;
  }

  void finish(RequestId id, std::string_view output = "") {
    std::vector<TokenId> tokens = tokens_of(output);
    tokens.push_back(0);
    const int replica = replicas_.at(id);
    router_.take_report(
        {.replica = replica,
         .outputs = {{.id = id,
                      .status = RequestStatus::kFinished,
                      .outputs = {{.token_ids = tokens, .finish_reason = FinishReason::kStop}}}},
         .ended_samples = ++ended_[replica]});
  }

  int run(std::string_view prompt, std::string_view output = "") {
    const int replica = submit(prompt);
    finish(last_id_, output);
    return replica;
  }

  RequestId last_id_ = 0;
  std::map<RequestId, int> replicas_;
  std::map<int, int64_t> ended_;
  ReplicaRouter router_{
      2,
      {.samples = 4, .prompt_tokens = 1 << 20, .cached_tokens = 64 * kBlockTokens},
      [this](int replica, const worker::Command& command) {
        replicas_[std::get<worker::Submit>(command).id] = replica;
      }};
};

TEST_F(AffinityTest, ATurnFollowsTheTokensThatWereSampled) {
  EXPECT_EQ(submit("SS"), 0);
  EXPECT_EQ(submit("SS"), 1);
  finish(1, "a");
  finish(2, "b");
  EXPECT_EQ(submit("other"), 0);
  EXPECT_EQ(submit("SSax", "another salt"), 1);
  EXPECT_EQ(submit("more"), 1);
  EXPECT_EQ(submit("SSbx"), 1) << "though it is the busier";
}

TEST_F(AffinityTest, ASystemPromptDrawsNeitherABurstNorATrickle) {
  for (const char letter : std::string("abcdef")) submit(std::string("SSS") + letter);
  EXPECT_EQ(router_.requests_per_replica(), (std::vector<int64_t>{3, 3}));
  for (RequestId id = 1; id <= 6; ++id) finish(id);
  for (const char letter : std::string("abcdefghij")) run(std::string("TTT") + letter);
  EXPECT_EQ(router_.requests_per_replica(), (std::vector<int64_t>{8, 8}));
}

TEST_F(AffinityTest, ATurnFollowsAHistoryThatItsTemplateHasCut) {
  EXPECT_EQ(run("Sq", "think"), 0);
  EXPECT_EQ(run("Sqar", "think"), 0);
  EXPECT_EQ(run("Sqarbs", "think"), 0);
}

TEST_F(AffinityTest, ATurnFollowsItsSampleThoughItsBlocksAreShared) {
  EXPECT_EQ(run("S"), 0);
  EXPECT_EQ(submit("Sx"), 0);
  const std::string turn = {'S', '\0'};  // Each sample ends with the token 0.
  EXPECT_EQ(submit(turn), 0);
  EXPECT_EQ(submit(turn), 1) << "a second branch";
}

TEST_F(AffinityTest, ATurnWaitsBehindOneBatchAtMost) {
  std::vector<std::string> on_first;
  for (char letter = 'a'; on_first.size() < 9; ++letter) {
    if (run(std::string(1, letter)) == 0) on_first.emplace_back(2, letter);
  }
  for (const std::string& turn : on_first)
    EXPECT_EQ(submit(turn), &turn == &on_first.back() ? 1 : 0);
}

TEST_F(AffinityTest, OldPrefixesAreForgotten) {
  EXPECT_EQ(run("a"), 0);
  EXPECT_EQ(run("b"), 1);
  EXPECT_EQ(run(std::string(130, 'c')), 0);
  EXPECT_EQ(run("aa"), 1);
}

}  // namespace
}  // namespace lockstep::engine
