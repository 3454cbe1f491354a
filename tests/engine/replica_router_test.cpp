#include "engine/requests/replica_router.h"

#include <gtest/gtest.h>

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

}  // namespace
}  // namespace lockstep::engine
