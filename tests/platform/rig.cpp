#include "platform/rig.h"

#include <cmath>
#include <numeric>

#include "base/env.h"
#include "base/error.h"
#include "base/os/plugins.h"
#include "comm/job.h"
#include "support/plugin_folder.h"

namespace lockstep::conformance {
namespace {

constexpr size_t kWeightCapacity = 16 << 20;

void expect_close(const std::vector<Rig::Result>& found, const std::vector<Rig::Result>& wanted) {
  ASSERT_EQ(found.size(), wanted.size());
  ASSERT_FALSE(wanted.empty());
  for (size_t i = 0; i < wanted.size(); ++i) {
    const std::vector<float>& values = wanted[i].values;
    ASSERT_EQ(found[i].values.size(), values.size()) << "in result " << i;
    double largest = 0;
    for (const float value : values) {
      if (std::abs(value) < FLT_MAX) largest = std::max<double>(largest, std::abs(value));
    }
    for (size_t k = 0; k < values.size(); ++k) {
      if (found[i].values[k] == values[k]) continue;  // Infinities too.
      ASSERT_NEAR(found[i].values[k], values[k], wanted[i].tolerance * largest)
          << "at element " << k << " of result " << i;
    }
  }
}

void compare_rank(Dtype compute, comm::World* world, const std::function<void(Rig&)>& run) {
  Rig built_in(make_cpu_platform({}), {}, compute, world);
  run(built_in);
  std::unique_ptr<Platform> platform = make_tested_platform(built_in.rank());
  const comm::GroupOptions backend = tested_backend(*platform);
  Rig tested(std::move(platform), backend, compute, world);
  try {
    run(tested);
  } catch (const InvalidArgument& error) {
    // A platform need not have every op, if it says so.
    if (std::string_view(error.what()).find(" has no op ") == std::string_view::npos) throw;
    GTEST_SKIP() << error.what();
  }
  expect_close(tested.results(), built_in.results());
}

}  // namespace

std::unique_ptr<Platform> make_tested_platform(int rank) {
  static const std::string kName = [] {
    ::setenv("LOCKSTEP_PLUGIN_PATH", plugin_folder("platforms").c_str(), /*overwrite=*/0);
    return env("LOCKSTEP_TEST_PLATFORM").value_or("strict");
  }();
  const PlatformEntry* entry = plugins::find_platform(kName);
  if (entry == nullptr) fail<InvalidArgument>("no plugin has the platform {}", kName);
  const std::optional<std::string> devices = env("LOCKSTEP_TEST_DEVICES");
  return entry->create({.name = kName, .device = devices ? rank % std::stoi(*devices) : rank});
}

bool tested_platform_has(Dtype dtype) {
  static const std::vector<Dtype> kDtypes = make_tested_platform()->traits().dtypes;
  return std::ranges::count(kDtypes, dtype) > 0;
}

std::vector<Dtype> tested_dtypes(std::vector<Dtype> dtypes) {
  std::erase_if(dtypes, std::not_fn(tested_platform_has));
  return dtypes;
}

comm::GroupOptions tested_backend(Platform& platform) {
  const auto hook = [&platform](const BackendRequest& request) {
    return platform.create_backend(request);
  };
  return {.backend = env("LOCKSTEP_TEST_BACKEND").value_or(platform.traits().backend),
          .create_backend = hook};
}

void on_ranks(int ranks, const std::function<void(comm::World&)>& body) {
  if (const auto most = env("LOCKSTEP_TEST_RANKS"); most && ranks > std::stoi(*most))
    GTEST_SKIP() << "a case needs " << ranks << " ranks";
  comm::run_job(ranks, body);
}

std::vector<int32_t> count_from(int32_t first, int64_t count) {
  std::vector<int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

Rig::Rig(std::unique_ptr<Platform> platform, comm::GroupOptions backend, Dtype compute,
         comm::World* world)
    : platform_(std::move(platform)),
      backend_(std::move(backend)),
      compute_(compute),
      world_(world) {
  platform_->use_kernel_set(platform_->kernel_sets().back());
  memory(kWeightCapacity, MemoryTag::kWeights);
  recorder_.emplace(compute, kMaxRows, rank(), size());
  if (world != nullptr) options_.group = &run_of(size());
}

Backend& Rig::run_of(int ranks) {
  const std::vector<int> members = count_from(rank() / ranks * ranks, ranks);
  return groups_.emplace_back(*world_, members, "run", backend_).backend();
}

std::vector<float> Rig::random(int64_t count, float spread) {
  std::vector<float> values(count);
  std::normal_distribution<float> normal(0, spread);
  for (float& value : values) value = normal(random_);
  return values;
}

Location Rig::memory(size_t bytes, MemoryTag tag) {
  Region& region = regions_.emplace_back(*platform_, tag, bytes);
  region.grow_to(bytes);
  return region.start();
}

Location Rig::poisoned(size_t bytes) {
  const Location start = memory(bytes, MemoryTag::kKvCache);
  platform_->upload(start, std::vector(bytes, std::byte{0xFF}));
  return start;
}

Weight Rig::weight(Dtype dtype, const Shape& shape, const std::vector<float>& values) {
  const Weight weight{regions_.front().start() + weight_bytes_, dtype, shape};
  weight_bytes_ += platform_->weight_bytes(dtype, shape);
  check_invariant(weight_bytes_ <= kWeightCapacity, "a case's weights fit");
  if (shape.numel() == 0) return weight;
  platform_->write_weight(weight, Box::whole(shape),
                          TensorView::contiguous(values.data(), Dtype::kF32, shape));
  return weight;
}

Weight Rig::matrix(Dtype dtype, int64_t outputs, int64_t inputs) {
  const float spread = 1 / std::sqrt(static_cast<float>(inputs));
  return weight(dtype, {outputs, inputs}, random(outputs * inputs, spread));
}

Value Rig::input(int64_t width, float spread) {
  return recorder_->record(
      op::Embed{weight(Dtype::kF32, {kMaxRows, width}, random(kMaxRows * width, spread))});
}

// Only float32 can be stored, so a compute value goes through the identity matrix.
void Rig::watch(Value value, int64_t width, std::optional<double> tolerance) {
  std::vector<float> identity(width * width);
  for (int64_t i = 0; i < width; ++i) identity[i * width + i] = 1;
  watch_float32(recorder_->linear(value, {weight(compute_, {width, width}, identity)}), width,
                tolerance.value_or(compute_ == Dtype::kF32 ? kFloat32Sums : kBfloat16Step));
}

void Rig::watch_float32(Value value, int64_t width, double tolerance) {
  watched_.push_back({memory(kMaxRows * width * sizeof(float)), width, tolerance});
  recorder_->record(op::StoreRows{watched_.back().start}, {value});
}

void Rig::launch(const Batch& batch, std::optional<int64_t> rows) {
  if (!executable_) executable_ = platform_->compile(std::move(*recorder_).finish(), options_);
  executable_->launch(batch);
  for (const auto& [start, width, tolerance] : watched_)
    add_result({download<float>(start, rows.value_or(batch.rows()) * width), tolerance});
  platform_->synchronize();
}

void Rig::launch(int rows) {
  const std::vector<TokenId> tokens = count_from(0, rows);
  const Chunk chunk{.rows = rows};
  launch({.tokens = tokens, .chunks = {&chunk, rows > 0 ? 1U : 0U}});
}

void Rig::suspend_and_resume() {
  if (executable_->suspend()) executable_->resume();
}

void Conformance::compare_in_int8(int ranks, const std::function<void(Rig&)>& run) {
  if (tested_platform_has(Dtype::kI8)) return compare_on(ranks, run);
  EXPECT_THAT([] { make_tested_platform()->weight_bytes(Dtype::kI8, {1, 1}); },
              testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr("int8")));
}

void Conformance::compare(const std::function<void(Rig&)>& run) {
  compare_rank(GetParam(), nullptr, run);
}

void Conformance::compare_on(int ranks, const std::function<void(Rig&)>& run) {
  on_ranks(ranks, [&](comm::World& world) { compare_rank(GetParam(), &world, run); });
}

INSTANTIATE_TEST_SUITE_P(Platform, Conformance,
                         testing::ValuesIn(tested_dtypes({Dtype::kF32, Dtype::kBF16})),
                         [](const auto& test) { return std::string(to_string(test.param)); });

}  // namespace lockstep::conformance
