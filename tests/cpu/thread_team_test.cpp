#include "cpu/runtime/thread_team.h"

#include <gtest/gtest.h>

#include <vector>

namespace lockstep::cpu {
namespace {

TEST(ThreadTeam, RunsEachTaskOnceAndPhasesInOrder) {
  for (const int size : {1, 2, 7}) {
    ThreadTeam team(size);
    for (int tasks = 0; tasks < 30; ++tasks) {
      std::vector<int> even(tasks, 0);
      std::vector<int> odd(tasks, 0);
      team.run([&](ThreadTeam::Member& member) {
        for (int round = 0; round < 5; ++round) {
          member.for_each(tasks, [&](int64_t i) { odd[i] += even[tasks - 1 - i] + 1; });
          member.barrier();
          member.for_each(tasks, [&](int64_t i) { even[i] = odd[tasks - 1 - i]; });
          member.barrier();
        }
      });
      EXPECT_EQ(even, std::vector<int>(tasks, 31));
    }
  }
}

}  // namespace
}  // namespace lockstep::cpu
