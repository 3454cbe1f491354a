// What takes several ranks: the ops that communicate, and the platform's backend. Ranks are
// threads.

#include <future>
#include <thread>

#include "base/range.h"
#include "comm/conformance.h"
#include "comm/job.h"
#include "platform/rig.h"
#include "weights/table/inspection.h"

namespace lockstep::conformance {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

// Each rank has other values.
Value own_input(Rig& rig, const std::vector<int64_t>& widths) {
  std::vector<Value> all;
  all.reserve(widths.size());
  for (const int64_t width : widths) all.push_back(rig.input(width));
  return all[rig.rank()];
}

TEST_P(Conformance, CollectivesWithUnevenAndEmptyShares) {
  compare_on(3, [](Rig& rig) {
    Recorder& r = rig.recorder();
    const std::vector<int64_t> widths = {33, 0, 8};
    const Value share = own_input(rig, widths);
    rig.watch(r.record(op::AllGather{widths}, {r.record(op::Cast{}, {share})}), 41, kExact);
    rig.watch_float32(r.record(op::JoinRows{}, {r.record(op::AllToAll{widths}, {share})}), 41,
                      kExact);
    const Weight table = rig.matrix(rig.compute(), 7, 10);
    rig.watch_float32(
        r.record(op::AllReduce{}, {r.record(op::Embed{table, int64_t{7} * rig.rank()})}), 10,
        kExact);
    for (const int rows : {20, 0, 1}) rig.launch(rows);
  });
}

constexpr int kAllExperts = 7;
constexpr int64_t kHidden = 40;
constexpr int64_t kInner = 50;

std::vector<int64_t> cut(int64_t total, int parts) {
  std::vector<int64_t> sizes(parts);
  for (int i = 0; i < parts; ++i) sizes[i] = even_share(total, parts, i).size();
  return sizes;
}

// Two of the experts have a second slot.
op::Experts make_experts(Rig& rig, int run_size, Dtype dtype) {
  const std::vector<int32_t> placement = {3, 0, 1, 2, 6, 4, 5, 3, 0};
  op::Experts experts{.experts = kAllExperts,
                      .slot_counts = cut(std::ssize(placement), rig.size() / run_size),
                      .inner_widths = cut(kInner, run_size),
                      .outer_widths = cut(kHidden, run_size),
                      .rank = rig.rank(),
                      .placement = rig.upload(placement),
                      .load = rig.upload(std::vector<int64_t>(placement.size()))};
  std::vector<std::vector<float>> values(kAllExperts);
  for (std::vector<float>& matrices : values) matrices = rig.random(3 * kHidden * kInner, 0.15F);
  const auto own_rows = [&](int expert, int matrix, int64_t outputs, int64_t inputs) {
    const Range rows = even_share(outputs, run_size, rig.rank() % run_size);
    const auto first = values[expert].begin() + matrix * outputs * inputs + rows.begin * inputs;
    return rig.weight(dtype, {rows.size(), inputs}, {first, first + rows.size() * inputs});
  };
  const Range slots =
      even_share(std::ssize(placement), rig.size() / run_size, rig.rank() / run_size);
  for (const int32_t expert : std::span(placement).subspan(slots.begin, slots.size())) {
    experts.slots.push_back({own_rows(expert, 0, kInner, kHidden),
                             own_rows(expert, 1, kInner, kHidden),
                             own_rows(expert, 2, kHidden, kInner)});
  }
  return experts;
}

// As gpt-oss has them. A bias follows from its expert, so that both copies have the same.
void add_biases_and_clamp(Rig& rig, int run_size, op::Experts& experts) {
  const std::vector<float> values = rig.random(3 * kAllExperts * kInner);
  const auto own_part = [&](int expert, int matrix, int64_t outputs) {
    const Range rows = even_share(outputs, run_size, rig.rank() % run_size);
    const auto first = values.begin() + (3 * expert + matrix) * kInner + rows.begin;
    return rig.weight(rig.compute(), {rows.size()}, {first, first + rows.size()});
  };
  const std::vector<int32_t> placement = rig.download<int32_t>(experts.placement, 9);
  int64_t place = even_share(9, rig.size() / run_size, rig.rank() / run_size).begin;
  for (op::Experts::Slot& slot : experts.slots) {
    const int expert = placement[place++];
    slot.gate_bias = own_part(expert, 0, kInner);
    slot.up_bias = own_part(expert, 1, kInner);
    slot.down_bias = own_part(expert, 2, kHidden);
  }
  experts.clamp = {.alpha = 1.702F, .limit = 1.2F};
}

void run_experts(Rig& rig, int run_size, Dtype dtype, bool is_clamped = false) {
  Recorder& r = rig.recorder();
  rig.options().expert_group = rig.options().group;
  rig.options().expert_run = &rig.run_of(run_size);
  op::Experts experts = make_experts(rig, run_size, dtype);
  if (is_clamped) add_biases_and_clamp(rig, run_size, experts);
  const Value x = r.record(op::Cast{}, {rig.input(kHidden)});
  const Value routes = r.record(op::Route{.top_k = 2}, {rig.input(kAllExperts)});
  const double rounding = dtype == Dtype::kF32 ? kFloat32Sums : kBfloat16Step;
  rig.watch_float32(r.record(op::JoinRows{}, {r.record(experts, {r.operand(x, dtype), routes})}),
                    kHidden, dtype == Dtype::kI8 ? kInt8Step : rounding);
  for (const int rows : {kMaxRows, 1, 0, 5}) rig.launch(rows);

  // Which copy gets a row is the platform's choice, but both must get some.
  const std::vector<int64_t> load = rig.download<int64_t>(experts.load, 9);
  EXPECT_GT(std::min({load[0], load[1], load[7], load[8]}), 0);
  const std::vector<int64_t> by_expert = {load[1] + load[8], load[2], load[3], load[0] + load[7],
                                          load[5],           load[6], load[4]};
  rig.add_result({{by_expert.begin(), by_expert.end()}, kExact});
}

TEST_P(Conformance, Experts) {
  for (const auto& [ranks, run_size] : {std::pair(1, 1), {2, 1}, {2, 2}, {4, 2}}) {
    SCOPED_TRACE(testing::Message() << ranks << " ranks in runs of " << run_size);
    compare_on(ranks,
               [run_size = run_size](Rig& rig) { run_experts(rig, run_size, rig.compute()); });
  }
}

TEST_P(Conformance, ExpertsWithBiasesAndAClamp) {
  for (const int ranks : {1, 2})
    compare_on(ranks,
               [=](Rig& rig) { run_experts(rig, ranks, rig.compute(), /*is_clamped=*/true); });
}

TEST_P(Conformance, ExpertsInInt8) {
  compare_in_int8(2, [](Rig& rig) { run_experts(rig, 2, Dtype::kI8); });
}

void on_tested_backend(int ranks,
                       const std::function<void(Platform&, comm::World&, comm::Group&)>& run) {
  on_ranks(ranks, [&](comm::World& world) {
    const std::unique_ptr<Platform> platform = make_tested_platform(world.rank());
    comm::Group group(world, comm::all_ranks(world), "all", tested_backend(*platform));
    run(*platform, world, group);
  });
}

// All members give the same values.
comm::Tensor to_device(comm::Group& group, const TensorView& values) {
  comm::Tensor copy = comm::Tensor::empty(values.dtype, values.shape, group.backend());
  group.backend().all_reduce(copy, values, ReduceOp::kMax);
  return copy;
}

std::vector<int32_t> to_host(comm::Group& group, const TensorView& values) {
  const comm::Tensor copy = comm::Tensor::empty(values.dtype, values.shape);
  group.backend().all_reduce(copy, values, ReduceOp::kMax);
  return comm::values_of(copy);
}

TEST(PlatformBackend, PassesTheSuiteOfTheBackends) {
  for (const int ranks : {1, 2, 3}) {
    on_tested_backend(ranks, [&](Platform&, comm::World&, comm::Group& group) {
      comm::check_conformance(group, /*seed=*/ranks, comm::long_tests() ? 60 : 15);
    });
  }
}

TEST(PlatformBackend, ResultsLieOnTheDeviceOfTheirInputs) {
  on_tested_backend(2, [](Platform&, comm::World&, comm::Group& group) {
    const comm::Tensor input = to_device(group, comm::view_of({1, 2, 3}));
    const comm::Tensor all = group.all_gather(input.narrow(0, group.rank(), 2));
    EXPECT_EQ(all.device.type, group.backend().device().type);
    EXPECT_THAT(to_host(group, all), ElementsAre(1, 2, 2, 3));
    EXPECT_THAT(to_host(group, group.all_reduce(input)), ElementsAre(2, 4, 6));

    TensorView foreign = input;
    foreign.device.type = -1;
    EXPECT_THROW(group.all_reduce(foreign), InvalidArgument);
  });
}

TEST(PlatformBackend, AFailureEndsAWaitForAPeerThatNeverCalls) {
  for (const bool is_collective : {true, false}) {
    std::promise<void> has_thrown;
    on_tested_backend(2, [&](Platform&, comm::World& world, comm::Group& group) {
      const comm::Tensor values = to_device(group, comm::view_of({1}));
      group.barrier();
      if (group.rank() == 1) {
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
        world.fail("on purpose");
        EXPECT_EQ(has_thrown.get_future().wait_for(comm::kGenerous / 2), std::future_status::ready);
        return;
      }
      EXPECT_THAT([&] { is_collective ? void(group.all_reduce(values)) : group.recv(values, 1); },
                  ThrowsMessage<CommError>(HasSubstr("on purpose")));
      has_thrown.set_value();
    });
  }
}

// An update compares its replicas and tied tensors wherever they lie.
TEST_P(Conformance, UpdatesAreCheckedAndWrittenFromTheDevice) {
  on_tested_backend(1, [](Platform& platform, comm::World&, comm::Group& group) {
    Rig rig(make_cpu_platform({}), {}, GetParam());
    std::vector<float> values = rig.random(45 * 70);
    values.back() = 3.4e38F;  // Infinite as bfloat16.
    const TensorView host = comm::view_of(values, Dtype::kF32, {45, 70});
    const comm::Tensor device = to_device(group, host);

    const Box box{{3, 5}, {40, 9}};
    const Weight weight{{platform.reserve(MemoryTag::kWeights, 1 << 20)}, GetParam(), box.extent};
    platform.commit(weight.location, 1 << 20);
    platform.write_weight(weight, Box::whole(box.extent), slice(device, box));
    const comm::Tensor stored = comm::Tensor::empty(GetParam(), box.extent);
    platform.read_weight(weight, Box::whole(box.extent), stored);
    const uint64_t wanted = weights::stored_fingerprint(slice(host, box), box.offset, GetParam());
    EXPECT_EQ(weights::stored_fingerprint(stored, box.offset, GetParam()), wanted);

    if (device.device.is_host()) return;  // The library reads those itself.
    const Inspection part =
        weights::inspect_on(platform, slice(device, box), box.offset, GetParam(), true);
    EXPECT_TRUE(part.is_finite);
    EXPECT_EQ(part.fingerprint, wanted);
    EXPECT_EQ(weights::inspect_on(platform, device, {0, 0}, GetParam(), false).is_finite,
              GetParam() == Dtype::kF32);

    // Whole vectors of bfloat16, for which a platform may have a quicker way.
    std::vector<uint16_t> halves(size_t{3} * 2048, 0x7f7f);
    for (const bool is_finite : {true, false}) {
      if (!is_finite) halves[2 * 2048 + 1029] = 0xff80;
      const comm::Tensor plain = to_device(group, comm::view_of(halves, Dtype::kBF16, {3, 2048}));
      EXPECT_EQ(weights::inspect_on(platform, plain, {0, 0}, GetParam(), false).is_finite,
                is_finite);
    }
  });
}

}  // namespace
}  // namespace lockstep::conformance
