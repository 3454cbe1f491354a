#include "server/http/memory_budget.h"

#include <gtest/gtest.h>

#include <deque>
#include <random>
#include <vector>

#include "protocol/requests/http_error.h"

namespace lockstep::server {
namespace {

using protocol::Status;

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kLimit = 64 * kMiB;

/// A request that keeps all that it gets, until it ends or is refused.
struct Client {
  explicit Client(MemoryBudget& budget)
      : account(std::make_shared<Account>(budget, std::bind_front(&Client::refuse, this))) {}

  void ask(int64_t bytes, Claimant claimant) {
    account->reserve(bytes, claimant, [this](LeasePtr lease, const std::exception_ptr& error) {
      error ? refuse(error) : leases.push_back(std::move(lease));
    });
  }

  void refuse(const std::exception_ptr& error) {
    leases.clear();
    try {
      std::rethrow_exception(error);
    } catch (const protocol::HttpError& refusal) {
      status = refusal.status();
    }
  }

  std::shared_ptr<Account> account;
  std::vector<LeasePtr> leases;
  Status status = protocol::Status::kOk;
};

class MemoryBudgetTest : public testing::Test {
 protected:
  Client& holding(int64_t bytes) {
    Client& client = clients_.emplace_back(budget_);
    client.leases.push_back(client.account->take(bytes));
    return client;
  }

  Client& asking(int64_t bytes, Claimant claimant) {
    Client& client = clients_.emplace_back(budget_);
    client.ask(bytes, claimant);
    return client;
  }

  void tick() {
    budget_.tick();
    for (; !tasks_.empty(); tasks_.pop_front()) tasks_.front()();
  }

  std::deque<std::function<void()>> tasks_;
  MemoryBudget budget_{kLimit, [this](auto task) { tasks_.push_back(std::move(task)); }};
  std::deque<Client> clients_;
};

TEST_F(MemoryBudgetTest, SmallRequestsAndThoseUnderWayPassLargeNewOnes) {
  Client& first = holding(33 * kMiB);
  const Client& large = asking(kMiB, Claimant::kLargeNewcomer);
  EXPECT_EQ(asking(100, Claimant::kSmallNewcomer).leases.size(), 1);
  EXPECT_EQ(asking(20 * kMiB, Claimant::kUnderWay).leases.size(), 1);
  tick();
  EXPECT_TRUE(large.account->is_waiting());
  first.leases.clear();
  tick();
  EXPECT_EQ(large.leases.size(), 1);
}

TEST_F(MemoryBudgetTest, OfTwoThatWaitForEachOtherTheLaterGivesWay) {
  Client& first = holding(20 * kMiB);
  Client& second = holding(20 * kMiB);
  first.ask(20 * kMiB, Claimant::kUnderWay);
  tick();
  EXPECT_TRUE(first.account->is_waiting());
  second.ask(20 * kMiB, Claimant::kUnderWay);
  tick();
  EXPECT_EQ(first.leases.size(), 2);
  EXPECT_EQ(second.status, protocol::Status::kTooManyRequests);
}

TEST_F(MemoryBudgetTest, PastTheLimitOnlyTheLargestGo) {
  const Client& small = holding(10 * kMiB);
  const Client& largest = holding(30 * kMiB);
  const Client& large = holding(25 * kMiB);
  tick();
  EXPECT_EQ(largest.status, protocol::Status::kTooManyRequests);
  EXPECT_EQ(small.status, protocol::Status::kOk);
  EXPECT_EQ(large.status, protocol::Status::kOk);
  EXPECT_EQ(asking(57 * kMiB, Claimant::kUnderWay).status, protocol::Status::kContentTooLarge);
}

// Each client asks three times, or gets unasked, and then leaves.
TEST_F(MemoryBudgetTest, RandomClientsStayWithinTheLimitAndNoneWaitsForEver) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::vector<Client*> busy(12);
    for (Client*& client : busy) client = &clients_.emplace_back(budget_);
    for (int step = 0; !busy.empty(); ++step) {
      ASSERT_LT(step, 10'000) << "round " << round << " is deadlocked";
      Client& client = *busy[random() % busy.size()];
      const int64_t bytes = random() % (int64_t{1} << (14 + random() % 13));
      const Claimant newcomer =
          budget_.is_small(bytes) ? Claimant::kSmallNewcomer : Claimant::kLargeNewcomer;
      if (client.account->is_waiting()) continue;
      if (client.status != protocol::Status::kOk || client.leases.size() == 3) {
        client.leases.clear();
        std::erase(busy, &client);
      } else if (!client.leases.empty() && random() % 4 == 0) {
        client.leases.push_back(client.account->take(bytes));
      } else {
        client.ask(bytes, client.leases.empty() ? newcomer : Claimant::kUnderWay);
      }
      tick();
      ASSERT_LE(budget_.used(), kLimit);
    }
    ASSERT_EQ(budget_.used(), 0);
    clients_.clear();
  }
}

}  // namespace
}  // namespace lockstep::server
