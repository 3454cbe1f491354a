#include <rapidcheck.h>
#include <sys/socket.h>

#include <atomic>
#include <latch>
#include <list>
#include <thread>

#include "base/os/socket.h"
#include "base/wire.h"
#include "job.h"

namespace lockstep::comm {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;

class StoreTest : public testing::Test {
 protected:
  std::unique_ptr<Store> connect(Seconds timeout = kGenerous) const {
    return connect_store("127.0.0.1", server_->port(), timeout);
  }

  /// Sends bytes, and returns what the server answers before it closes the connection.
  std::string raw_exchange(std::string_view bytes) const {
    const net::Limit limit{Deadline::after(kGenerous)};
    const Fd socket = net::connect_tcp({"127.0.0.1", server_->port()}, limit);
    EXPECT_EQ(net::send_some(socket, bytes), bytes.size());
    ::shutdown(socket.get(), SHUT_WR);
    std::string answer;
    while (net::wait_for(socket, POLLIN, limit) && !net::receive_some(socket, answer).closed) {
    }
    return answer;
  }

  const std::string validate_{"\x00\xCE\xF7\x85\x3C", 5};
  std::optional<StoreServer> server_{std::in_place};
  std::unique_ptr<Store> store_ = connect();
};

TEST_F(StoreTest, KeepsValuesAndCounters) {
  store_->set("key", std::string("a\0b", 3));
  store_->append("key", "c");
  EXPECT_EQ(connect()->get("key"), std::string("a\0bc", 4));
  EXPECT_EQ(store_->add("count", 5), 5);
  EXPECT_EQ(store_->add("count", -7), -2);
  EXPECT_EQ(store_->get("count"), "-2");
  EXPECT_EQ(store_->compare_set("lock", "held", "mine"), "held");
  EXPECT_FALSE(store_->contains("lock"));
  EXPECT_EQ(store_->compare_set("lock", "", "mine"), "mine");
  EXPECT_EQ(store_->compare_set("lock", "", "yours"), "mine");
  EXPECT_TRUE(store_->remove("lock"));
  EXPECT_FALSE(store_->remove("lock"));
}

TEST_F(StoreTest, TakesValuesUpTo8MiB) {
  std::string value(8 << 20, 'x');
  store_->set("key", value);
  EXPECT_TRUE(store_->get("key") == value);
  EXPECT_ERROR(store_->set("key", value + 'x'), InvalidArgument, "up to 8 MiB");
}

TEST_F(StoreTest, GetWaitsForTheKeyUntilTheTimeout) {
  const std::unique_ptr<Store> hasty = connect(500ms);
  EXPECT_ERROR(hasty->get("late"), CommError, "nobody set the key 'late'");
  const std::jthread setter([&] {
    std::this_thread::sleep_for(20ms);
    hasty->set("late", "here");
  });
  EXPECT_EQ(store_->get("late"), "here");
}

TEST_F(StoreTest, ALostServerIsAnError) {
  const int port = server_->port();
  EXPECT_ERROR(StoreServer("127.0.0.1", port), CommError, "Address already in use");
  server_.reset();
  EXPECT_ERROR(store_->get("key"), CommError, "lost the store");
  EXPECT_ERROR(connect_store("127.0.0.1", port, 20ms), CommError, "Connection refused");
}

TEST_F(StoreTest, DropsStrangersAndMalformedRequests) {
  const std::string ping = "\x0Dping";
  EXPECT_EQ(raw_exchange(validate_ + ping), "ping");
  EXPECT_EQ(raw_exchange(ping), "");
  EXPECT_EQ(raw_exchange("GET / HTTP/1.1\r\n\r\n"), "");
  EXPECT_EQ(raw_exchange(validate_ + "\x63" + ping), "");
  EXPECT_EQ(raw_exchange(validate_ + "\x03" + wire::encode(~uint64_t{0}) + ping), "");

  std::vector<Fd> silent(200);
  for (Fd& socket : silent) socket = net::connect_tcp({"127.0.0.1", server_->port()}, {});
  EXPECT_EQ(connect()->add("count", 1), 1);
  EXPECT_EQ(store_->add("count", 1), 2);
}

TEST_F(StoreTest, SurvivesAnyRequests) {
  const auto piece =
      rc::gen::oneOf(rc::gen::map(rc::gen::inRange<uint8_t>(0, 15), wire::encode<uint8_t>),
                     rc::gen::map(rc::gen::inRange<uint64_t>(0, 3), wire::encode<uint64_t>),
                     rc::gen::map(rc::gen::arbitrary<std::string>(), wire::encode<std::string>));
  EXPECT_TRUE(rc::check([&] {
    std::string bytes = validate_;
    for (const std::string& part : *rc::gen::container<std::vector<std::string>>(piece))
      bytes += part;
    raw_exchange(bytes);
    store_->set("key", bytes);
    RC_ASSERT(store_->get("key") == bytes);
  }));
}

TEST(World, RefusesWrongOptions) {
  EXPECT_ERROR(World({.rank = 2, .size = 2}), InvalidArgument, "no rank 2 in a world of size 2");
  EXPECT_ERROR(World({.size = 2}), InvalidArgument, "the port 0");
  EXPECT_ERROR(World({.timeout = 0s}), InvalidArgument, "must be positive");
}

TEST(World, TheFirstCauseReachesEveryRankOnce) {
  std::atomic<int> calls = 0;
  std::latch informed(4);
  const auto on_failure = [&](const std::string& cause) {
    EXPECT_EQ(cause, "first");
    if (++calls <= 4) informed.count_down();
  };
  std::latch connected(4);
  const auto body = [&](World& world) {
    EXPECT_THAT(world.local_ranks(), ElementsAre(0, 1, 2, 3));
    connected.arrive_and_wait();
    if (world.rank() == 2) world.fail("first");
    informed.wait();
    world.fail("second");
    EXPECT_EQ(world.failure(), "first");
    EXPECT_ERROR(whole_group(world), CommError, "cannot make group all: first");
  };
  run_job(4, body, {.on_failure = on_failure});
  EXPECT_EQ(calls, 4);
}

TEST(World, AFailureInterruptsTheRendezvousOnEveryRankThatHasCome) {
  const StoreServer store;
  World leader({.port = store.port(), .size = 3, .timeout = kGenerous}, World::Deferred{});
  run_threads(3, [&](int thread) {
    if (thread == 0) {
      EXPECT_ERROR(leader.connect(), CommError, "rank 1 could not start");
    } else if (thread == 2) {
      EXPECT_ERROR(World({.port = store.port(), .rank = 2, .size = 3, .timeout = kGenerous}),
                   CommError, "rank 1 could not start");
    } else {
      while (leader.describe(2) == "rank 2") std::this_thread::sleep_for(1ms);
      leader.fail("rank 1 could not start");
    }
  });
}

TEST(World, ClosingInterruptsTheRendezvous) {
  World world({.port = StoreServer().port(), .rank = 1, .size = 2}, World::Deferred{});
  const std::jthread closer([&] {
    std::this_thread::sleep_for(20ms);
    world.close();
  });
  EXPECT_ERROR(world.connect(), CommError, "the world was closed");
}

TEST(World, RanksMustAgreeOnTheSize) {
  const StoreServer store;
  run_threads(2, [&](int rank) {
    EXPECT_ERROR(
        World({.port = store.port(), .rank = rank, .size = 2 + rank, .timeout = kGenerous}),
        InvalidArgument, "was given a world size of");
  });
}

TEST(World, TwoProcessesCannotHaveOneRank) {
  const StoreServer store;
  run_threads(3, [&](int thread) {
    const int rank = std::min(thread, 1);
    EXPECT_ERROR(World({.port = store.port(), .rank = rank, .size = 3, .timeout = kGenerous}),
                 Error, "two processes were given the rank 1");
  });
}

TEST(World, IgnoresWhatAFailedJobLeftInTheStore) {
  const StoreServer store;
  EXPECT_ERROR(World({.port = store.port(), .size = 3, .timeout = 100ms}), CommError,
               "rank 1, rank 2 did not connect within 0.1 s");
  run_threads(2, [&](int rank) {
    if (rank == 0) std::this_thread::sleep_for(50ms);
    const World world({.port = store.port(), .rank = rank, .size = 2, .timeout = kGenerous});
    EXPECT_EQ(world.failure(), std::nullopt);
  });
}

TEST(World, DoesNotWaitAtAnOldCardWhosePortHasASilentNewOwner) {
  const StoreServer store;
  EXPECT_ERROR(World({.port = store.port(), .size = 2, .timeout = 100ms}), CommError, "rank 1");
  const std::string card = connect_store("127.0.0.1", store.port())->get("lockstep//leader");
  const Fd squatter =
      net::listen_tcp({"127.0.0.1", wire::decode<int>(card.substr(card.size() - 4))});
  run_threads(2, [&](int rank) {
    if (rank == 0) net::wait_for(squatter, POLLIN, {Deadline::after(kGenerous)});
    const World world({.port = store.port(), .rank = rank, .size = 2, .timeout = kGenerous});
  });
}

TEST(World, MakingAGroupWithARankThatHasLeftFails) {
  run_job(2, [](World& world) {
    if (world.rank() == 1) return;
    EXPECT_ERROR(whole_group(world), CommError, world.describe(1) + " has left the job");
    EXPECT_EQ(world.failure(), std::nullopt);
  });
}

Launch launch_with(const std::vector<std::pair<const char*, std::string>>& variables) {
  std::list<ScopedEnv> scope;
  for (const char* name : {"RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"}) {
    scope.emplace_front(name, "");
  }
  scope.emplace_front("MASTER_ADDR", "node-a");
  scope.emplace_front("MASTER_PORT", "29500");
  for (const auto& [name, value] : variables) scope.emplace_front(name, value);
  return read_launch_environment();
}

TEST(Launch, ReadsSlurmsVariables) {
  const Launch launch = launch_with({{"SLURM_PROCID", "9"},
                                     {"SLURM_NTASKS", "11"},
                                     {"SLURM_LOCALID", "1"},
                                     {"SLURM_NODEID", "2"},
                                     {"SLURM_STEP_TASKS_PER_NODE", "4(x2),3"}});
  EXPECT_EQ(launch.launcher, "srun");
  EXPECT_EQ(launch.world.host, "node-a");
  EXPECT_THAT((std::vector{launch.world.rank, launch.world.size, launch.local_rank,
                           launch.local_size, launch.world.port}),
              ElementsAre(9, 11, 1, 3, 29500));
}

TEST(Launch, PrefersTheInnermostLauncher) {
  const Launch launch = launch_with({{"SLURM_PROCID", "0"}, {"RANK", "3"}, {"WORLD_SIZE", "4"}});
  EXPECT_EQ(launch.launcher, "torchrun");
  EXPECT_EQ(launch.world.rank, 3);
}

TEST(Launch, NeverGuessesTooFewRanksOnAHost) {
  for (const char* rank : {"0", "3", "7"}) {
    const Launch launch = launch_with({{"RANK", rank}, {"LOCAL_RANK", rank}, {"WORLD_SIZE", "8"}});
    EXPECT_EQ(launch.local_size, 8);
    EXPECT_FALSE(launch.tells_local_size);
  }
  EXPECT_TRUE(launch_with({{"RANK", "0"}, {"WORLD_SIZE", "8"}, {"LOCAL_WORLD_SIZE", "4"}})
                  .tells_local_size);
}

TEST(Launch, NamesTheVariableThatIsWrong) {
  EXPECT_ERROR(launch_with({}), InvalidArgument, "torchrun, mpirun or srun");
  EXPECT_ERROR(launch_with({{"RANK", "2"}, {"WORLD_SIZE", "2"}}), InvalidArgument, "RANK is '2'");
  EXPECT_ERROR(launch_with({{"RANK", "0"}, {"WORLD_SIZE", "2x"}}), InvalidArgument, "WORLD_SIZE");
  EXPECT_ERROR(launch_with({{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"MASTER_PORT", ""}}),
               InvalidArgument, "MASTER_PORT must be set");
}

}  // namespace
}  // namespace lockstep::comm
