#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <functional>
#include <random>

#include "lockstep/comm/group.h"
#include "lockstep/plugin/recorder.h"
#include "platform/region.h"

/// The platform conformance suite. A case runs twice on the same random numbers, on the built-in
/// platform and on the one that LOCKSTEP_TEST_PLATFORM names, and the results are compared.
namespace lockstep::conformance {

/// How far a result may be from the built-in platform's, as a share of its largest magnitude.
inline constexpr double kExact = 0;
inline constexpr double kFloat32Sums = 1e-5;   ///< The order of a sum may differ.
inline constexpr double kBfloat16Step = 8e-3;  ///< A value may round to the next bfloat16.
inline constexpr double kInt8Step = 2e-2;      ///< A platform quantises activations as it likes.

inline constexpr int kMaxRows = 160;

/// On the rank's own device, unless LOCKSTEP_TEST_DEVICES says that there are fewer.
std::unique_ptr<Platform> make_tested_platform(int rank = 0);
/// Whether its matrices may have that dtype.
bool tested_platform_has(Dtype dtype);
/// Those of the list that it has.
std::vector<Dtype> tested_dtypes(std::vector<Dtype> dtypes);
/// On its preferred backend, or on LOCKSTEP_TEST_BACKEND.
comm::GroupOptions tested_backend(Platform& platform);

/// Runs a job whose ranks are threads, unless they are more than LOCKSTEP_TEST_RANKS.
void on_ranks(int ranks, const std::function<void(comm::World&)>& body);

/// One rank's platform, and the means to feed a program and to read its values.
class Rig {
 public:
  struct Result {
    std::vector<float> values;
    double tolerance = 0;
  };

  /// With a world, programs run on a group of all its ranks.
  Rig(std::unique_ptr<Platform> platform, comm::GroupOptions backend, Dtype compute,
      comm::World* world = nullptr);

  Platform& platform() { return *platform_; }
  Recorder& recorder() { return *recorder_; }
  CompileOptions& options() { return options_; }
  Dtype compute() const { return compute_; }
  int rank() const { return world_ != nullptr ? world_->rank() : 0; }
  int size() const { return world_ != nullptr ? world_->size() : 1; }
  /// A device group of consecutive ranks, this one among them.
  Backend& run_of(int ranks);

  /// The same on both platforms and on all ranks.
  std::vector<float> random(int64_t count, float spread = 1);
  Location memory(size_t bytes, MemoryTag tag = MemoryTag::kScratch);
  /// Of the kind that a cache has, and full of NaN.
  Location poisoned(size_t bytes);
  Weight weight(Dtype dtype, const Shape& shape, const std::vector<float>& values);
  /// Its products have about the size of its inputs.
  Weight matrix(Dtype dtype, int64_t outputs, int64_t inputs);
  Weight vector(int64_t size) { return weight(compute_, {size}, random(size)); }

  template <typename T>
  Location upload(const std::vector<T>& values) {
    const Location start = memory(values.size() * sizeof(T));
    platform_->upload(start, std::as_bytes(std::span(values)));
    return start;
  }

  template <typename T>
  std::vector<T> download(Location start, size_t count) {
    std::vector<T> values(count);
    platform_->download(std::as_writable_bytes(std::span(values)), start);
    return values;
  }

  /// A float32 value with a random row for each token below kMaxRows.
  Value input(int64_t width, float spread = 1);
  /// Has each launch add this value's rows to the results. Its dtype sets the default tolerance.
  void watch(Value value, int64_t width, std::optional<double> tolerance = {});
  void watch_float32(Value value, int64_t width, double tolerance = kFloat32Sums);
  /// Compiles what was recorded, the first time. `rows` is how many the watched values have.
  void launch(const Batch& batch, std::optional<int64_t> rows = {});
  /// A batch of that many tokens, from one sequence.
  void launch(int rows);
  /// What sleep does to the program, if the platform keeps it.
  void suspend_and_resume();

  void add_result(Result result) { results_.push_back(std::move(result)); }
  const std::vector<Result>& results() const { return results_; }

 private:
  struct Watched {
    Location start;
    int64_t width = 0;
    double tolerance = 0;
  };

  std::unique_ptr<Platform> platform_;
  comm::GroupOptions backend_;
  Dtype compute_;
  comm::World* world_;
  std::deque<comm::Group> groups_;
  std::deque<Region> regions_;
  size_t weight_bytes_ = 0;
  std::mt19937 random_{1};
  CompileOptions options_;
  std::optional<Recorder> recorder_;
  std::unique_ptr<Executable> executable_;
  std::vector<Watched> watched_;
  std::vector<Result> results_;
};

std::vector<int32_t> count_from(int32_t first, int64_t count);

/// The parameter is the compute dtype: each that the platform has.
class Conformance : public testing::TestWithParam<Dtype> {
 protected:
  /// On a platform without int8, the case must be refused by name instead.
  static void compare_in_int8(int ranks, const std::function<void(Rig&)>& run);
  static void compare(const std::function<void(Rig&)>& run);
  static void compare_on(int ranks, const std::function<void(Rig&)>& run);
};

}  // namespace lockstep::conformance
