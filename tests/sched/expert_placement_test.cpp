#include "sched/expert_placement.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <random>
#include <set>

#include "base/range.h"

namespace lockstep::sched {
namespace {

RC_GTEST_PROP(ExpertPlacement, KeepsEveryExpertAndNeverRaisesThePeak, (uint32_t seed)) {
  std::mt19937 random(seed);
  const auto up_to = [&](int limit) { return 1 + static_cast<int>(random() % limit); };
  const int experts = up_to(20);
  const int slots = experts + up_to(8) - 1;
  std::vector<int64_t> counts(up_to(7));
  for (size_t rank = 0; rank < counts.size(); ++rank)
    counts[rank] = even_share(slots, counts.size(), rank).size();
  Placement placement(slots);
  for (int slot = 0; slot < slots; ++slot) placement[slot] = slot % experts;

  for (int round = 0; round < 3; ++round) {
    std::vector<int64_t> loads(experts);
    for (int64_t& load : loads) load = up_to(1 << up_to(12)) - 1;
    const Placement next = rebalance(placement, counts, loads);
    RC_ASSERT(std::ssize(next) == slots);
    RC_ASSERT(std::ssize(std::set(next.begin(), next.end())) == experts);
    RC_ASSERT(std::ranges::max(rank_loads(next, counts, loads)) <=
              std::ranges::max(rank_loads(placement, counts, loads)));
    RC_ASSERT(rebalance(next, counts, loads) == next);
    placement = next;
  }
}

TEST(ExpertPlacement, SpareSlotsGoToTheBusiestExpert) {
  const std::vector<int64_t> counts{2, 2, 2};
  const std::vector<int64_t> loads{10, 10, 10, 90};
  const Placement next = rebalance({0, 1, 2, 3, 0, 1}, counts, loads);
  EXPECT_EQ(rank_loads(next, counts, loads), (std::vector<double>{40, 40, 40}));
}

TEST(ExpertPlacement, NothingMovesWithoutLoad) {
  const Placement placement{2, 0, 1, 2};
  EXPECT_EQ(rebalance(placement, std::vector<int64_t>{2, 2}, std::vector<int64_t>(3)), placement);
}

}  // namespace
}  // namespace lockstep::sched
