#include <cmath>
#include <latch>
#include <thread>

#include "base/env.h"
#include "conformance.h"
#include "job.h"

namespace lockstep::comm {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Ints = std::vector<int32_t>;
using Sizes = std::vector<int64_t>;

std::vector<std::string> conformance_backends() {
  if (const auto chosen = env("LOCKSTEP_TEST_BACKEND")) return {*chosen};
  std::vector<std::string> backends = host_backends();
  backends.emplace_back("store");
  return backends;
}

class Conformance : public testing::TestWithParam<std::tuple<std::string, int>> {
  ScopedEnv plugins_{"LOCKSTEP_PLUGIN_PATH",
                     env("LOCKSTEP_PLUGIN_PATH").value_or(test_plugin_folder("example"))};
};

// Every backend gets the same cases and must match one reference, so all give the same bits.
TEST_P(Conformance, MatchesTheSerialReference) {
  const auto [backend, size] = GetParam();
  run_job(size, [backend = backend](World& world) {
    const int rounds = (long_tests() ? 240 : 60) / world.size();
    // With the smaller buffer, most tensors take several rounds.
    for (const int buffer_size : {1, 1 << 19}) {
      Group group(world, all_ranks(world), "all",
                  {backend, {{"buffer_size", std::to_string(buffer_size)}}});
      check_conformance(group, buffer_size, rounds);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Backends, Conformance,
                         testing::Combine(testing::ValuesIn(conformance_backends()),
                                          testing::Values(1, 2, 3, 4, 8)));

TEST(Group, AllToAllJoinsInSenderOrder) {
  run_job(2, [](World& world) {
    Group group = whole_group(world);
    const bool first = world.rank() == 0;
    const Ints square = first ? Ints{1, 2, 3, 4} : Ints{5, 6, 7, 8};
    const Tensor row = group.all_to_all(view_of(square, Dtype::kI32, {2, 2}));
    EXPECT_EQ(row.shape, Shape({1, 4}));
    EXPECT_EQ(values_of(row), first ? Ints({1, 2, 5, 6}) : Ints({3, 4, 7, 8}));

    const Tensor ragged =
        first ? group.all_to_all(view_of({1, 2, 3}), 0, -1, Sizes{1, 2}, Sizes{1, 3})
              : group.all_to_all(view_of({4, 5, 6, 7}), 0, -1, Sizes{3, 1}, Sizes{2, 1});
    EXPECT_EQ(values_of(ragged), first ? Ints({1, 4, 5, 6}) : Ints({2, 3, 7}));
  });
}

TEST(Group, SumsInRankOrderAndHalfFloatsInFloat32) {
  run_job(3, [](World& world) {
    Group group = whole_group(world);
    const std::vector<float> term = {std::vector{1e8F, 1.0F, -1e8F}[world.rank()]};
    EXPECT_THAT(values_of<float>(group.all_reduce(view_of(term, Dtype::kF32, {1}))),
                ElementsAre(0));
    // 256 + 1 + 1 in bfloat16, where each 1 on its own would be rounded away.
    const std::vector<uint16_t> half = {static_cast<uint16_t>(world.rank() == 0 ? 0x4380 : 0x3F80)};
    EXPECT_THAT(values_of<uint16_t>(group.all_reduce(view_of(half, Dtype::kBF16, {1}))),
                ElementsAre(0x4381));
  });
}

TEST(Group, MinAndMaxPassNanOn) {
  run_job(3, [](World& world) {
    Group group = whole_group(world);
    std::vector<float> values(3, 1.0F);
    values[world.rank()] = NAN;
    for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
      EXPECT_THAT(values_of<float>(group.all_reduce(view_of(values, Dtype::kF32, {3}), op)),
                  testing::Each(testing::IsNan()));
    }
  });
}

TEST(Group, MembersMayComeInAnyOrder) {
  run_job(4, [](World& world) {
    if (world.rank() == 1) return;
    Group group(world, {3, 0, 2}, "some");
    EXPECT_THAT(values_of(group.all_gather(view_of({world.rank()}))), ElementsAre(3, 0, 2));
    EXPECT_EQ(group.broadcast_bytes(std::to_string(world.rank()), 0), "3");
  });
}

TEST(Group, BackendCallsAllocateNothing) {
  run_job(2, [](World& world) {
    Group group = whole_group(world);
    const Tensor matrix = Tensor::empty(Dtype::kU8, {1000, 700});
    const Tensor other = Tensor::empty(Dtype::kU8, {1000, 700});
    const std::vector columns = {matrix.narrow(1, 0, 300), matrix.narrow(1, 300, 300)};
    const std::vector others = {other.narrow(1, 0, 300), other.narrow(1, 300, 300)};
    const int64_t before = allocation_count();
    if (world.rank() == 0) std::this_thread::sleep_for(20ms);  // The other goes to sleep.
    group.backend().all_gather(columns, columns[world.rank()]);
    group.backend().all_to_all(others, columns);
    group.backend().all_reduce(columns[0], columns[0], ReduceOp::kSum);
    EXPECT_EQ(allocation_count(), before);
    EXPECT_THAT(group.recent_calls(),
                HasSubstr("all_to_all #2 (uint8 [1000, 300])\nall_reduce #3"));
    EXPECT_GT(allocation_count(), before);
  });
}

TEST(Group, WrongArgumentsSendNothing) {
  run_job(2, [](World& world) {
    Group group = whole_group(world);
    const Ints values = {1, 2, 3};
    const TensorView x = view_of(values);
    if (world.rank() == 0) {
      EXPECT_ERROR(group.all_gather(x, 1), InvalidArgument, "dimension 1 is not in [-1, 1)");
      EXPECT_ERROR(group.all_gather(x, 0, Sizes{3}), InvalidArgument, "each of 2 members");
      EXPECT_ERROR(group.all_gather(x, 0, Sizes{2, 3}), InvalidArgument, "entry 0 of the sizes");
      EXPECT_ERROR(group.all_to_all(x, 0, 0, Sizes{1, 1}), InvalidArgument, "don't add up");
      EXPECT_ERROR(group.all_to_all(x, 0, 0, Sizes{4, -1}), InvalidArgument, "[4, -1]");
      EXPECT_ERROR(group.broadcast(x, 2), InvalidArgument, "no member 2");
      EXPECT_ERROR(group.send(x, 0), InvalidArgument, "its own peer");
      EXPECT_ERROR(group.all_reduce(TensorView()), InvalidArgument, "has no memory");
      EXPECT_ERROR(group.backend().all_gather({&x, 1}, x), InvalidArgument, "has 1 tensors");
      EXPECT_ERROR(group.backend().all_reduce(x.narrow(0, 0, 1), x, ReduceOp::kSum),
                   InvalidArgument, "int32 [1] in one argument and int32 [3]");
    }
    EXPECT_THAT(values_of(group.all_reduce(x)), ElementsAre(2, 4, 6));
  });
}

class Faults : public testing::TestWithParam<std::string> {
 protected:
  /// The last rank of three makes `odd` in place of `usual`. All must then name both calls.
  static void expect_mismatch(const std::function<void(Group&)>& usual,
                              const std::function<void(Group&)>& odd, const std::string& one,
                              const std::string& other) {
    run_job(3, [&](World& world) {
      Group group = whole_group(world, GetParam());
      const auto shows_both = ThrowsMessage<CommError>(AllOf(HasSubstr(one), HasSubstr(other)));
      EXPECT_THAT([&] { (world.rank() == 2 ? odd : usual)(group); }, shows_both);
      EXPECT_THAT([&] { group.barrier(); }, shows_both);
    });
  }

  const Ints values_ = Ints(6);
  const TensorView matrix_ = view_of(values_, Dtype::kI32, {2, 3});
};

TEST_P(Faults, AnotherRootDimensionOrShapeIsAMismatch) {
  expect_mismatch([&](Group& g) { g.broadcast_bytes("", 0); },
                  [&](Group& g) { g.broadcast_bytes("", 1); }, "(root 0)", "(root 1)");
  expect_mismatch([&](Group& g) { g.all_gather(matrix_, 0); },
                  [&](Group& g) { g.all_gather(matrix_, 1); }, "dim 0", "dim 1");
  expect_mismatch([&](Group& g) { g.gather(matrix_); },
                  [&](Group& g) { g.gather(view_of(values_, Dtype::kI32, {3, 2})); },
                  "rank 1: gather #1 (int32 [2, 3]", "rank 2: gather #1 (int32 [3, 2]");
}

TEST_P(Faults, SharesThatOnePairDisagreesOnFailEverybody) {
  const Ints one = {0};
  expect_mismatch([&](Group& g) { g.all_gather(view_of(one)); },
                  [&](Group& g) { g.all_gather(view_of(one), 0, Sizes{1, 2, 1}); },
                  "expects int32 [1], int32 [1], int32 [1]", "expects int32 [1], int32 [2]");
  expect_mismatch([&](Group& g) { g.all_to_all(matrix_, 1, 1); },
                  [&](Group& g) { g.all_to_all(matrix_, 1, 1, {}, Sizes{1, 2, 1}); },
                  "rank 2 gave all_to_all the gather_sizes [1, 2, 1]", "send it [1, 1, 1]");
}

TEST_P(Faults, TwoSendsToEachOtherAreAMismatch) {
  run_job(2, [&](World& world) {
    Group group = whole_group(world, GetParam());
    EXPECT_ERROR(
        group.send(matrix_, 1 - world.rank()), CommError,
        "rank 0: send #1 (int32 [2, 3], peer 1)\n  rank 1: send #1 (int32 [2, 3], peer 0)");
  });
}

TEST_P(Faults, AFailureWakesACall) {
  std::latch ready(3);
  run_job(3, [&](World& world) {
    Group group = whole_group(world, GetParam());
    group.barrier();
    ready.arrive_and_wait();
    if (world.rank() == 2) {
      std::this_thread::sleep_for(50ms);
      world.fail("the disk is full");
    }
    EXPECT_ERROR(group.barrier(), CommError, "barrier #2 on group all: the disk is full");
  });
}

TEST_P(Faults, ClosingWakesACallOnThisRankAndFailsThePeers) {
  std::latch done(2);
  run_job(2, [&](World& world) {
    Group group = whole_group(world, GetParam());
    if (world.rank() == 0) {
      const std::jthread closer([&] {
        std::this_thread::sleep_for(50ms);
        group.close();
      });
      EXPECT_ERROR(group.barrier(), CommError, "closed");
    }
    done.arrive_and_wait();
    if (world.rank() == 0) return;
    const auto two_barriers = [&] {
      group.barrier();  // Rank 0 may have done its part of this one.
      group.barrier();
    };
    EXPECT_ERROR(two_barriers(), CommError, world.describe(0) + " has closed a group");
  });
}

TEST_P(Faults, ARankThatIsDoneMayLeaveAtOnce) {
  for (int repeat = 0; repeat < 5; ++repeat) {
    run_job(3, [](World& world) {
      const std::string large(3 << 20, 'x');
      EXPECT_TRUE(whole_group(world, GetParam()).broadcast_bytes(large) == large);
    });
  }
}

TEST_P(Faults, TheTimeoutNamesTheRankAtTheEndOfTheChain) {
  std::latch done(3);
  const auto body = [&](World& world) {
    Group group = whole_group(world, GetParam());
    if (world.rank() == 1) std::this_thread::sleep_for(100ms);  // Rank 0's deadline comes first.
    if (world.rank() < 2) {
      EXPECT_ERROR(group.recv_bytes(world.rank() + 1), CommError,
                   world.describe(2) + " is alive but did not come within 1.5 s");
    }
    done.arrive_and_wait();
  };
  run_job(3, body, {.timeout = 1.5s});
}

TEST_P(Faults, ADeadlockShowsEveryCall) {
  const auto body = [](World& world) {
    Group group = whole_group(world, GetParam());
    EXPECT_THAT([&] { world.rank() == 0 ? group.barrier() : group.send_bytes("", 0); },
                ThrowsMessage<CommError>(
                    AllOf(HasSubstr("rank 0 waits for rank 1 in barrier #1 on group all"),
                          HasSubstr("rank 1 waits for rank 0 in send_bytes #1"))));
  };
  run_job(2, body, {.timeout = 1.5s});
}

INSTANTIATE_TEST_SUITE_P(Backends, Faults, testing::ValuesIn(host_backends()));

TEST(StatelessGroup, OneProcessIsInSeveralUnderDifferentRanks) {
  const StoreServer store;
  run_threads(2, [&](int thread) {
    const auto join = [&](int rank, const std::string& prefix) {
      return Group::stateless(
          {.port = store.port(), .rank = rank, .size = 2, .timeout = kGenerous, .prefix = prefix});
    };
    Group first = join(thread, "first");
    Group second = join(1 - thread, "second");
    EXPECT_THAT(values_of(first.all_gather(view_of({thread}))), ElementsAre(0, 1));
    first.close();
    EXPECT_THAT(values_of(second.all_gather(view_of({thread}))), ElementsAre(1, 0));
  });
}

TEST(StatelessGroup, RankZeroServesTheStoreAgainAndAgain) {
  const int port = StoreServer().port();
  run_threads(3, [&](int rank) {
    for (int repeat = 0; repeat < 10; ++repeat) {
      Group group = Group::stateless({.port = port, .rank = rank, .size = 3, .timeout = kGenerous});
      EXPECT_THAT(values_of(group.all_reduce(view_of({repeat}))), ElementsAre(3 * repeat));
    }
  });
}

TEST(Plugins, AnUnknownBackendListsTheKnownOnes) {
  const ScopedEnv path("LOCKSTEP_PLUGIN_PATH", "/no/such/folder:" + test_plugin_folder("example"));
  World world({});
  EXPECT_ERROR(whole_group(world, "nccl"), InvalidArgument,
               "'nccl' is unknown; the known ones are auto, shm, store, gloo");
  EXPECT_ERROR(Group(world, {0}, "g", {"shm", {{"color", "red"}}}), InvalidArgument, "color");
  EXPECT_ERROR(Group(world, {0}, "g", {"shm", {{"buffer_size", "1k"}}}), InvalidArgument, "'1k'");
}

TEST(Plugins, OneForAnotherVersionIsRefused) {
  const ScopedEnv path("LOCKSTEP_PLUGIN_PATH", test_plugin_folder("future"));
  World world({});
  EXPECT_ERROR(whole_group(world, "future"), Error, "future.so was built for interface version");
  EXPECT_THAT(known_backends(), ElementsAre("auto", "shm", "gloo"));
}

}  // namespace
}  // namespace lockstep::comm
