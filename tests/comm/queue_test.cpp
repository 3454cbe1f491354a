#include <atomic>
#include <fstream>
#include <latch>
#include <random>
#include <thread>

#include "job.h"

namespace lockstep::comm {
namespace {

using namespace std::chrono_literals;

/// On "gloo", every reader is as if on another host.
class Queue : public testing::TestWithParam<std::string> {
 protected:
  static Coordinator with_queue(World& world, const QueueOptions& options = {}) {
    return {world,
            {all_ranks(world)},
            {.name = "q",
             .device = {GetParam()},
             .use_device_communicator = false,
             .use_message_queue = true,
             .queue = options}};
  }
};

TEST_P(Queue, EveryReaderGetsEveryMessageInOrder) {
  for (const QueueOptions options : {QueueOptions{1, 100}, QueueOptions{3, 64}, QueueOptions{}}) {
    run_job(4, [&](World& world) {
      Coordinator coordinator = with_queue(world, options);
      std::mt19937 random(1);
      for (size_t length = 0; length < 300; ++length) {
        std::string message(length == 150 ? 2 * options.slot_bytes + 1 : length, '\0');
        for (size_t i = 0; i < message.size(); i += 1 + i / 64)
          message[i] = static_cast<char>(random());
        if (world.rank() == 0) {
          coordinator.queue().write(message);
        } else {
          ASSERT_TRUE(coordinator.queue().read() == message) << "message " << length;
        }
      }
      if (world.rank() != 0) {
        EXPECT_EQ(coordinator.queue().read(), std::nullopt);
      }
    });
  }
}

TEST_P(Queue, ASlowReaderHoldsTheWriterBackWithoutADeadline) {
  std::atomic<int> written = 0;
  const auto body = [&](World& world) {
    Coordinator coordinator = with_queue(world, {.slots = 3});
    if (world.rank() == 0) {
      for (; written < 5; ++written) coordinator.queue().write("message");
      return;
    }
    while (written < 3) std::this_thread::sleep_for(1ms);
    if (world.rank() == 2) {
      std::this_thread::sleep_for(1.5s);
      EXPECT_EQ(written, 3);
    }
    for (int i = 0; i < 5; ++i) EXPECT_EQ(coordinator.queue().read(), "message");
  };
  run_job(3, body, {.timeout = 1s});
}

TEST_P(Queue, MessagesOutliveTheirWriter) {
  std::latch gone(2);
  run_job(2, [&](World& world) {
    Coordinator coordinator = with_queue(world);
    const std::string large(3 << 20, 'x');
    if (world.rank() == 0) {
      coordinator.queue().write("small");
      coordinator.queue().write(large);
      world.close();
    }
    gone.arrive_and_wait();
    if (world.rank() == 0) return;
    EXPECT_EQ(coordinator.queue().read(), "small");
    EXPECT_TRUE(coordinator.queue().read() == large);
    EXPECT_EQ(coordinator.queue().read(), std::nullopt);
    EXPECT_EQ(world.failure(), std::nullopt);
  });
}

TEST_P(Queue, ClosingWakesBothEnds) {
  run_job(2, [](World& world) {
    Coordinator full = with_queue(world, {.slots = 1});
    Coordinator empty = with_queue(world);
    if (world.rank() == 0) {
      const auto flood = [&] {
        while (true) full.queue().write("message");
      };
      EXPECT_ERROR(flood(), CommError, world.describe(1) + " has closed it");
      EXPECT_EQ(world.failure(), std::nullopt);
      return;
    }
    const std::jthread closer([&] {
      std::this_thread::sleep_for(50ms);
      world.close();
    });
    EXPECT_EQ(empty.queue().read(), std::nullopt);
  });
}

TEST_P(Queue, AFailureWakesBothEnds) {
  std::latch ready(3);
  run_job(3, [&](World& world) {
    Coordinator full = with_queue(world, {.slots = 1});
    Coordinator empty = with_queue(world);
    if (world.rank() == 0) full.queue().write("first");
    ready.arrive_and_wait();
    if (world.rank() == 0) {
      EXPECT_ERROR(full.queue().write("second"), CommError, "writing to queue q:0: no power");
    } else if (world.rank() == 1) {
      EXPECT_ERROR(empty.queue().read(), CommError, "reading from queue q:1: no power");
    } else {
      std::this_thread::sleep_for(50ms);
      world.fail("no power");
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Backends, Queue, testing::ValuesIn(host_backends()));

TEST(MessageQueue, RunsBothWaysFromSeveralThreads) {
  run_job(3, [](World& world) {
    if (world.rank() == 1) return;
    MessageQueue down(world, 2, {0}, "down");
    MessageQueue up(world, 0, {2}, "up");
    MessageQueue& out = world.rank() == 2 ? down : up;
    MessageQueue& in = world.rank() == 2 ? up : down;
    EXPECT_ERROR(in.write(""), InvalidArgument, "this rank reads");
    EXPECT_ERROR(out.read(), InvalidArgument, "this rank writes");
    run_threads(3, [&](int thread) {
      for (int i = 0; i < 1000; ++i) {
        if (thread > 0) out.write("ping");
        for (int writer = 0; thread == 0 && writer < 2; ++writer) ASSERT_EQ(in.read(), "ping");
      }
    });
  });
}

int64_t resident_shared_kib() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "RssShmem:") continue;
  int64_t kib = 0;
  status >> kib;
  return kib;
}

TEST(MessageQueue, SmallMessagesLeaveTheRingUncommitted) {
  World world({});
  MessageQueue queue(world, 0, {}, "q");
  const int64_t before = resident_shared_kib();
  for (int i = 0; i < 10'000; ++i) queue.write(std::string(1000, 'x'));
  EXPECT_LT(resident_shared_kib() - before, 1024);
  queue.write(std::string(4 << 20, 'x'));
  EXPECT_GT(resident_shared_kib() - before, 3072);
  EXPECT_ERROR(MessageQueue(world, 0, {}, "q", {.slots = 0}), InvalidArgument, "1 to 65536 slots");
}

}  // namespace
}  // namespace lockstep::comm
