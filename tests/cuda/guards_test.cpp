// What keeps a faulty library, device or peer from doing harm.

#include <gmock/gmock.h>

#include <future>

#include "comm/job.h"
#include "cuda/devices.h"
#include "cuda/emulator/driver.h"
#include "cuda/emulator/tensor_core.h"
#include "kernels/kernel.h"
#include "lockstep/plugin/recorder.h"
#include "platform.h"
#include "platform/region.h"
#include "program/tuner.h"

namespace lockstep::gpu {
namespace {

using emulator::EmulatedDriver;
using testing::HasSubstr;
using testing::ThrowsMessage;

// On the emulator's clock it takes no time, so whatever is admitted is also chosen.
class FakeLibrary final : public Library {
 public:
  enum Kind : uint64_t { kSplitsDepth, kWritesNothing, kRefuses, kSplitsFromSixteenRows, kExact };

  FakeLibrary(EmulatedDriver& driver, std::vector<Algorithm> algorithms)
      : driver_(driver), algorithms_(std::move(algorithms)) {}

  std::vector<Algorithm> propose(const Problem& /*problem*/) override { return algorithms_; }

  bool multiply(const Problem& problem, const Algorithm& algorithm,
                const Operands& operands) override {
    const uint64_t kind = algorithm[0];
    if (kind == kRefuses || kind == kWritesNothing) return kind == kWritesNothing;
    const bool splits =
        kind == kSplitsDepth || (kind == kSplitsFromSixteenRows && problem.rows >= 16);
    driver_.enqueue([=] {
      const int half = splits ? problem.depth / 2 : 0;
      for (int i = 0; i < problem.rows * problem.columns; ++i) {
        const int column = i % problem.columns;
        const Bf16* x = operands.x + i / problem.columns * problem.depth;
        const Bf16* w = operands.matrix + column * problem.depth;
        const float sum = tensor_core::chain(x, w, half) +
                          tensor_core::chain(x + half, w + half, problem.depth - half);
        operands.out[i / problem.columns * padded(problem.columns) + column] =
            problem.has_bias ? sum + operands.bias[column] : sum;
      }
    });
    return true;
  }

 private:
  EmulatedDriver& driver_;
  std::vector<Algorithm> algorithms_;
};

std::unique_ptr<Driver> with_library(std::vector<Library::Algorithm> algorithms) {
  auto driver = std::make_unique<EmulatedDriver>(EmulatedDriver::Options());
  driver->set_library(std::make_unique<FakeLibrary>(*driver, std::move(algorithms)));
  return driver;
}

// For a gated product with one bias, at 8 rows and at 16.
std::vector<size_t> count_admitted(std::vector<Library::Algorithm> algorithms) {
  Tuner tuner(std::make_shared<Stream>(with_library(std::move(algorithms))));
  const float bias = 0;
  DenseProduct dense{{.x = {.width = 64}, .epilogue = Epilogue::kGated, .factor_count = 1}};
  dense.product.factors[0] = {.bias = &bias, .out = {.width = 13}};
  tuner.prepare(dense.shape(), 16);
  const auto count = [&](int rows) {
    const DenseProduct::Method method = tuner.method(dense, rows);
    const auto* found = std::get_if<DenseProduct::Algorithms>(&method);
    return found != nullptr ? found->size() : 0;
  };
  return {count(8), count(16)};
}

TEST(Tuner, AdmitsALibraryOnlyForTheProblemsOnWhichItGivesOurBits) {
  using testing::ElementsAre;
  using Fake = FakeLibrary;
  EXPECT_THAT(count_admitted({{Fake::kSplitsDepth}, {Fake::kExact}}), ElementsAre(2, 2));
  EXPECT_THAT(count_admitted({{Fake::kSplitsFromSixteenRows}}), ElementsAre(2, 0));
  EXPECT_THAT(count_admitted({{Fake::kSplitsDepth}, {Fake::kWritesNothing}, {Fake::kRefuses}}),
              ElementsAre(0, 0));
}

// A gated product and then one with a bias, on five rows of a graph for eight.
std::vector<std::byte> run_mlp(std::unique_ptr<Driver> driver) {
  constexpr int64_t kWidth = 32;
  const auto platform = make_platform(std::move(driver));
  Region memory(*platform, MemoryTag::kWeights, 1 << 16);
  memory.grow_to(1 << 16);
  uint32_t count = 0;
  const auto weight = [&](const Shape& shape) {
    const Weight made{memory.start() + ++count * 4096, Dtype::kBF16, shape};
    const std::vector<Bf16> values = random_rows(kWidth, kWidth, 8, count);
    platform->write_weight(made, Box::whole(shape),
                           TensorView::contiguous(values.data(), made.dtype, shape));
    return made;
  };
  Recorder r(Dtype::kBF16, 8, 0, 1);
  const Value x = r.record(op::Cast{}, {r.record(op::Embed{weight({kWidth, kWidth})})});
  const Value gate = r.linear(x, {weight({kWidth, kWidth})});
  const Value inner = r.record(op::GatedSilu{}, {gate, r.linear(x, {weight({kWidth, kWidth})})});
  r.record(op::StoreRows{memory.start()},
           {r.linear(inner, {weight({kWidth, kWidth}), weight({kWidth})})});
  const std::vector<TokenId> tokens = {3, 1, 4, 1, 5};
  platform->compile(std::move(r).finish(), {})->launch({.tokens = tokens});
  std::vector<std::byte> out(sizeof(float) * kWidth * tokens.size());
  platform->download(out, memory.start());
  return out;
}

TEST(Tuner, AProgramHasTheSameBitsWithTheLibrary) {
  EXPECT_EQ(run_mlp(with_library({{FakeLibrary::kExact}})),
            run_mlp(open_tested_device("forwards")));
}

TEST(Lowering, RefusesByNameAnOpThatHasNoOverload) {
  Recorder r(Dtype::kBF16, 8, 0, 1);
  r.record(op::Quantize{}, {r.record(op::GatherRows{.width = 64})});
  const Program program = std::move(r).finish();
  const auto platform = make_platform(open_tested_device("forwards"));
  const auto names_it =
      ThrowsMessage<InvalidArgument>(HasSubstr("platform cuda has no op Quantize"));
  EXPECT_THAT([&] { platform->scratch_bytes(program, false); }, names_it);
  EXPECT_THAT([&] { platform->compile(program, {}); }, names_it);
}

void expect_refusal(std::function<float(float, const Grid&)> distort, const char* cause) {
  const auto platform = make_platform(std::make_unique<EmulatedDriver>(
      EmulatedDriver::Options{.settings = {.distort = std::move(distort)}}));
  EXPECT_THAT([&] { platform->use_kernel_set(platform->kernel_sets().back()); },
              ThrowsMessage<ModelError>(HasSubstr(cause)));
}

TEST(SelfCheck, RefusesADeviceThatIsWrong) {
  expect_refusal([](float sum, const Grid&) { return sum * 1.02F; }, "far from the CPU's");
  expect_refusal([](float, const Grid&) { return NAN; }, "far from the CPU's");
}

TEST(SelfCheck, RefusesADeviceWhoseBitsVaryWithTheBatch) {
  const auto distort = [](float sum, const Grid& grid) {
    return grid.threads == 10 * kLanes ? std::nextafter(sum, 0.0F) : sum;  // The tall tiles'.
  };
  expect_refusal(distort, "other bits alone than in a batch");
}

TEST(Devices, RanksBeyondTheLastShareThemUnlessOneWasAskedFor) {
  EXPECT_EQ(choose_device({.local_rank = 1, .device = 1}, 2), 1);
  EXPECT_EQ(choose_device({.local_rank = 2, .device = 2}, 2), 0);
  // Slurm shows each task its own GPU as device 0.
  EXPECT_EQ(choose_device({.local_rank = 1, .device = 1}, 1), 0);
  EXPECT_THAT([] { choose_device({.local_rank = 0, .device = 3}, 2); },
              ThrowsMessage<InvalidArgument>(HasSubstr("needs device 3")));
}

TEST(Devices, TheRooflineIsMeasured) {
  const std::optional<Roofline> roofline =
      make_platform(open_tested_device("forwards"))->measure_roofline();
  // The emulator's clock ticks a nanosecond for each step of the tensor cores.
  EXPECT_NEAR(roofline->flops, 2 * 16 * 8 * 16 * 1e9, 1e9);
  EXPECT_GT(roofline->bytes_per_second, 0);
}

// Member 1 of three lives on and never calls, while the others wait on their devices.
TEST(Watchdog, NamesTheMemberThatDidNotCome) {
  for (const bool share_a_device : {false, true}) {
    std::promise<void> has_thrown;
    const auto body = [&](comm::World& world) {
      const auto platform = make_platform(std::make_unique<EmulatedDriver>(
          EmulatedDriver::Options{.index = share_a_device ? 0 : world.rank()}));
      const auto hook = [&](const BackendRequest& request) {
        return platform->create_backend(request);
      };
      comm::Group group(world, comm::all_ranks(world), "all",
                        {.backend = "nccl", .create_backend = hook});
      if (world.rank() == 1) return has_thrown.get_future().wait();
      EXPECT_THAT([&] { group.barrier(); },
                  ThrowsMessage<CommError>(HasSubstr("failed: member 1 did not come within 3 s")));
      if (world.rank() == 0) has_thrown.set_value();
    };
    comm::run_job(3, body, {.timeout = comm::Seconds(3)});
  }
}

struct UnguardedKernel : Kernel<2 * kLanes> {
  static void run(uint32_t* const& out) {
    uint32_t& shared = shared_memory<uint32_t>();
    if (thread_index() == 0) shared = 7;
    if (thread_index() == kLanes) *out = shared;
  }
};

TEST(Emulator, OneOfItsSchedulesShowsAMissingBarrier) {
  std::vector<uint32_t> results;
  for (const char* name : {"forwards", "reversed"}) {
    Bench bench(open_tested_device(name));
    uint32_t* out = bench.upload(std::vector<uint32_t>(1));
    launch<UnguardedKernel>(bench.driver(), 1, out, sizeof(uint32_t));
    results.push_back(bench.download<uint32_t>(out, 1)[0]);
  }
  EXPECT_THAT(results, testing::ElementsAre(7, UINT32_MAX));
}

struct DivergentKernel : Kernel<kLanes> {
  static void run(const int& /*argument*/) {
    if (lane_index() != 3) shuffle_xor(0, 1);
  }
};

TEST(Emulator, RefusesAWarpOperationThatLacksALane) {
  Bench bench(open_tested_device("forwards"));
  launch<DivergentKernel>(bench.driver(), 1, 0);
  EXPECT_THAT([&] { bench.stream()->synchronize(); },
              ThrowsMessage<EngineError>(HasSubstr("thread 3 has returned")));
}

}  // namespace
}  // namespace lockstep::gpu
