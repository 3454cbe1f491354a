#include <algorithm>
#include <atomic>
#include <barrier>
#include <random>

#include "base/os/plugins.h"
#include "job.h"

namespace lockstep::comm {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Coordinator whole(World& world, const std::string& name, const GroupOptions& device = {}) {
  return {world, {all_ranks(world)}, {.name = name, .device = device, .use_message_queue = true}};
}

void exercise(Coordinator& coordinator) {
  EXPECT_THAT(values_of(coordinator.device_group().all_reduce(view_of({1}))),
              ElementsAre(coordinator.size()));
}

TEST(Mesh, ListsTheGroupsOfEachAxis) {
  const Mesh mesh(2, 4, 2);
  EXPECT_EQ(mesh.tp_groups(), RankLists({{0, 1, 2, 3}, {4, 5, 6, 7}}));
  EXPECT_EQ(mesh.dp_groups(), RankLists({{0, 4}, {1, 5}, {2, 6}, {3, 7}}));
  EXPECT_EQ(mesh.ep_groups(), RankLists({{0, 2, 4, 6}, {1, 3, 5, 7}}));
  EXPECT_EQ(mesh.etp_groups(), RankLists({{0, 1}, {2, 3}, {4, 5}, {6, 7}}));
  EXPECT_ERROR(Mesh(2, 4, 3), InvalidArgument, "etp=3 doesn't divide");
  EXPECT_ERROR(Mesh(0, 4), InvalidArgument, "dp=0");
}

TEST(Mesh, SharesExpertsAmongTheSameStageOfAllReplicas) {
  const Mesh mesh(2, 1, /*etp=*/2, /*pp=*/3);
  EXPECT_EQ(mesh.replica_groups(), RankLists({{0, 1, 2}, {3, 4, 5}}));
  EXPECT_EQ(mesh.mc2_groups(), RankLists({{0, 3}, {1, 4}, {2, 5}}));
  EXPECT_EQ(mesh.etp_groups(), mesh.mc2_groups());
  EXPECT_EQ(Mesh(1, 2, 1, 2).pp_groups(), RankLists({{0, 2}, {1, 3}}));
}

TEST(Coordinator, KnowsItsPlace) {
  run_job(6, [](World& world) {
    Coordinator dp(world, Mesh(3, 2).dp_groups(), {.name = "dp", .local_rank = 7});
    EXPECT_EQ(values_of(dp.host_group().all_gather(view_of({world.rank()}))), dp.ranks());
    EXPECT_EQ(dp.unique_name(), "dp:0");
    EXPECT_EQ(whole(world, "dp").unique_name(), "dp:1");
    EXPECT_EQ(Coordinator(world, {all_ranks(world)}).unique_name(), "anonymous:0");
    EXPECT_ERROR(dp.queue(), InvalidArgument, "without a message queue");
    if (world.rank() != 5) return;
    EXPECT_THAT((std::vector{dp.rank(), dp.size(), dp.rank_in_group(), dp.local_rank(),
                             dp.first_rank(), dp.last_rank(), dp.next_rank(), dp.previous_rank()}),
                ElementsAre(5, 3, 2, 7, 1, 5, 1, 3));
  });
}

TEST(Coordinator, ListsMustPartitionTheWorld) {
  run_job(2, [](World& world) {
    EXPECT_ERROR(Coordinator(world, {{0}}), InvalidArgument, "rank 1 is in none of the lists");
    EXPECT_ERROR(Coordinator(world, {{0, 1}, {1}}), InvalidArgument, "rank 1 comes twice");
    EXPECT_ERROR(Coordinator(world, {{0, 1, 2}}), InvalidArgument, "rank 2");
  });
}

TEST(Coordinator, AnotherOrderOfCreationShowsBoth) {
  run_job(2, [](World& world) {
    EXPECT_THAT([&] { whole(world, world.rank() == 0 ? "tp" : "ep"); },
                ThrowsMessage<CommError>(AllOf(HasSubstr("rank 0: coordinator tp"),
                                               HasSubstr("rank 1: coordinator ep"))));
  });
}

TEST(Coordinator, SuspendsAndResumesInPlace) {
  run_job(2, [](World& world) {
    Coordinator tp = whole(world, "tp");
    Backend& backend = tp.device_group().backend();
    EXPECT_FALSE(tp.resume());
    EXPECT_TRUE(tp.suspend());
    EXPECT_FALSE(tp.suspend());
    EXPECT_EQ(world.communicator_count(), 1);
    EXPECT_ERROR(backend.barrier(), CommError, "group tp:0 is suspended");
    tp.host_group().barrier();
    EXPECT_TRUE(tp.resume());
    backend.barrier();
    EXPECT_EQ(tp.unique_name(), "tp:0");
  });
}

/// A platform whose backend is the example plugin's under another name.
class Platform : public testing::Test {
 protected:
  GroupOptions device(BackendOptions options = {}) {
    return {"vendor", std::move(options), [this](BackendRequest request) {
              if (request.rank == failing_rank_) throw std::runtime_error("no device");
              if (failing_rank_ >= 0) request.store->get("what the failing rank would have set");
              made_ += request.rank == 0 ? 1 : 0;
              request.options.clear();
              return plugins::find_backend("store")->create(request);
            }};
  }

  ScopedEnv plugins_{"LOCKSTEP_PLUGIN_PATH", test_plugin_folder("example")};
  std::atomic<int> made_ = 0;
  std::atomic<int> failing_rank_ = -1;
};

TEST_F(Platform, EqualGroupsShareOneCommunicator) {
  run_job(2, [&](World& world) {
    std::vector<Coordinator> all;
    const auto shares = [&](const std::string& name, const GroupOptions& options,
                            const std::vector<int>& ranks = {0, 1}) {
      const int before = world.communicator_count();
      exercise(all.emplace_back(world, RankLists{ranks}, CoordinatorOptions{name, 0, options}));
      return world.communicator_count() == before + 1;  // The host group is always new.
    };
    EXPECT_FALSE(shares("tp", device()));
    EXPECT_TRUE(shares("ep", device()));
    EXPECT_TRUE(shares("mc2x", device({{"buffer_size", "0524288"}})));
    EXPECT_FALSE(shares("mc2", device()));
    EXPECT_TRUE(shares("mc2:again", device()));
    EXPECT_FALSE(shares("eplb", device()));
    EXPECT_FALSE(shares("dynamic_eplb", device()));
    EXPECT_FALSE(shares("dp", device()));  // Its buffer is smaller.
    EXPECT_FALSE(shares("tp", device(), {1, 0}));
    EXPECT_FALSE(shares("tp", device({{"color", "red"}})));
    EXPECT_FALSE(shares("tp", device({{"color", "red"}})));
    EXPECT_FALSE(shares("tp", {.backend = "shm"}));
    EXPECT_TRUE(shares("tp", {.backend = "auto"}));
  });
  EXPECT_EQ(made_, 8);
}

TEST(Registry, TheLastReleaseDestroys) {
  run_job(2, [](World& world) {
    Coordinator tp = whole(world, "tp");
    Coordinator ep = whole(world, "ep");
    tp.close();
    exercise(ep);
    EXPECT_EQ(world.communicator_count(), 2);
    ep.close();
    EXPECT_EQ(world.communicator_count(), 0);
  });
}

TEST(Registry, AHitOnOneRankAloneIsAMissOnAll) {
  run_job(2, [](World& world) {
    Coordinator old = whole(world, "tp");
    if (world.rank() == 0) old.close();
    Coordinator fresh = whole(world, "tp");
    old.close();  // This must leave the new entry alone.
    Coordinator sharing = whole(world, "ep");
    EXPECT_EQ(world.communicator_count(), 3);
    exercise(fresh);
    exercise(sharing);
  });
}

TEST(Registry, EqualCallsOnDifferentSharersAreAMismatch) {
  run_job(2, [](World& world) {
    Coordinator tp = whole(world, "tp");
    Coordinator ep = whole(world, "ep");
    ep.suspend();
    ep.resume();
    EXPECT_THAT([&] { (world.rank() == 0 ? tp : ep).device_group().all_reduce(view_of({1})); },
                ThrowsMessage<CommError>(
                    AllOf(HasSubstr("rank 0: all_reduce #1 (int32 [1], sum) on group tp:0"),
                          HasSubstr("rank 1: all_reduce #1 (int32 [1], sum) on group ep:0"))));
  });
}

TEST_F(Platform, AFailedHookLeavesNoTraceAndTheJobGoesOn) {
  std::barrier all(3);
  failing_rank_ = 1;
  run_job(3, [&](World& world) {
    const std::string prefix = world.rank() == 1 ? "" : world.describe(1) + " failed: ";
    EXPECT_ERROR(whole(world, "tp", device()), std::runtime_error, prefix + "no device");
    EXPECT_EQ(world.communicator_count(), 0);
    all.arrive_and_wait();
    failing_rank_ = -1;
    Coordinator tp = whole(world, "tp", device());
    EXPECT_EQ(tp.unique_name(), "tp:0");
    exercise(tp);
  });
}

TEST_F(Platform, DeviceCallsAreCheckedOnTheHostGroup) {
  run_job(2, [&](World& world) {
    Coordinator tp = whole(world, "tp", device());
    exercise(tp);
    tp.check_device_calls();
    tp.device_group().all_reduce(view_of({1}), world.rank() == 0 ? ReduceOp::kSum : ReduceOp::kMax);
    EXPECT_THAT([&] { tp.check_device_calls(); },
                ThrowsMessage<CommError>(AllOf(HasSubstr("all_reduce #2 (int32 [1], sum)"),
                                               HasSubstr("all_reduce #2 (int32 [1], max)"))));
  });
}

TEST_F(Platform, DeviceCallsWithEquallyManyElementsInOtherShapesAreCaught) {
  const std::vector<int32_t> values(6);
  const TensorView wide = view_of(values, Dtype::kI32, {2, 3});
  const TensorView tall = view_of(values, Dtype::kI32, {3, 2});
  const std::function<void(Group&, const TensorView&)> calls[] = {
      [](Group& group, const TensorView& x) { group.all_reduce(x); },
      [](Group& group, const TensorView& x) { group.all_gather(x, 0); }};
  for (const auto& call : calls) {
    run_job(2, [&](World& world) {
      Coordinator tp = whole(world, "tp", device());
      call(tp.device_group(), world.rank() == 0 ? wide : tall);
      EXPECT_THAT([&] { tp.check_device_calls(); },
                  ThrowsMessage<CommError>(AllOf(HasSubstr("[2, 3]"), HasSubstr("[3, 2]"))));
    });
  }
}

TEST_F(Platform, AFailureEndsAWaitInItsBackend) {
  run_job(2, [&](World& world) {
    Coordinator tp = whole(world, "tp", device());
    tp.host_group().barrier();
    if (world.rank() == 1) world.fail("the device is on fire");
    EXPECT_ERROR(exercise(tp), CommError, "all_reduce #1 on group tp:0: the device is on fire");
  });
}

// Every step allocates, so failing each allocation in turn fails each step in each possible place.
TEST(Coordinator, AFailureAtAnyStepLeaksNothing) {
  run_job(2, [](World& world) { whole(world, "warm-up"); });
  const Holdings before = Holdings::now();
  for (const int victim : {0, 1}) {
    std::atomic<bool> failed = true;
    int step = 0;
    while (failed) {
      ++step;
      run_job(2, [&](World& world) {
        std::optional<Coordinator> tp;
        if (world.rank() == victim) fail_allocation(allocation_count() + step);
        try {
          tp = whole(world, "tp");
        } catch (const std::exception&) {
          EXPECT_EQ(world.communicator_count(), 0) << "step " << step;
        }
        fail_allocation(0);
        if (world.rank() == victim) failed = !tp;
      });
      ASSERT_EQ(Holdings::now(), before) << "step " << step;
    }
    EXPECT_GT(step, 100);
  }
}

class LifeCycle : public testing::TestWithParam<std::string> {};

TEST_P(LifeCycle, AThousandCyclesLeakNothing) {
  const int cycles = GetParam() == "shm" || long_tests() ? 1000 : 10;
  std::vector<Holdings> holdings;
  std::vector<int64_t> private_bytes;
  std::barrier count(2, [&]() noexcept {
    holdings.push_back(Holdings::now());
    private_bytes.push_back(private_mapped_bytes());
  });
  run_job(2, [&](World& world) {
    count.arrive_and_wait();
    for (int cycle = 0; cycle < cycles; ++cycle) {
      Coordinator tp = whole(world, "tp", {GetParam()});
      tp.suspend();
      tp.resume();
      exercise(tp);
      if (cycle == 0) count.arrive_and_wait();
    }
    count.arrive_and_wait();
  });
  EXPECT_GT(holdings[1].shared_mappings, holdings[0].shared_mappings);
  EXPECT_EQ(holdings[2], holdings[0]);
  // The allocator and glibc's cache of stacks keep some; one buffer a cycle would be 500 MiB.
  EXPECT_LT(private_bytes[2] - private_bytes[1], 64 << 20);
}

TEST_P(LifeCycle, ThingsCloseInAnyOrderAndTwice) {
  for (int seed = 0; seed < 5; ++seed) {
    run_job(3, [&](World& world) {
      Coordinator tp = whole(world, "tp", {GetParam()});
      Coordinator ep = whole(world, "ep", {GetParam()});
      exercise(ep);
      std::vector<std::function<void()>> closings = {
          [&] { world.close(); }, [&] { tp.close(); },         [&] { ep.close(); },
          [&] { tp.suspend(); },  [&] { ep.queue().close(); }, [&] { tp.host_group().close(); }};
      std::ranges::shuffle(closings, std::mt19937(seed * 3 + world.rank()));
      for (int pass = 0; pass < 2; ++pass) {
        for (const auto& close : closings) close();
      }
      EXPECT_EQ(world.failure(), std::nullopt);
      EXPECT_ERROR(exercise(tp), CommError, "closed");
      EXPECT_ERROR(tp.resume(), CommError, "closed");
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, LifeCycle, testing::ValuesIn(host_backends()));

TEST(Coordinator, MayOutliveItsWorld) {
  const Holdings before = Holdings::now();
  std::optional<Coordinator> survivors[2];
  run_job(2, [&](World& world) { survivors[world.rank()] = whole(world, "tp"); });
  EXPECT_EQ(Holdings::now(), before);
  EXPECT_ERROR(exercise(*survivors[0]), CommError, "the world was closed");
}

}  // namespace
}  // namespace lockstep::comm
