#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/comm/coordinator.h"
#include "lockstep/error.h"
#include "support/expect_error.h"

namespace lockstep::comm {

/// Runs `body(rank)` on a thread for each rank. An exception fails the test.
void run_threads(int size, const std::function<void(int)>& body);
/// The same with a connected world for each rank, made from `options`.
void run_job(int size, const std::function<void(World&)>& body, WorldOptions options = {});

/// Long enough never to pass, and short enough for a hang to end as a failure.
inline constexpr Seconds kGenerous{60};

std::vector<int> all_ranks(const World& world);
Group whole_group(World& world, const std::string& backend = "shm");

/// "shm" and "gloo". Debian's Gloo isn't instrumented, so ThreadSanitizer gets "shm" alone.
std::vector<std::string> host_backends();
bool long_tests();

template <typename T>
TensorView view_of(const std::vector<T>& values, Dtype dtype, const Shape& shape) {
  EXPECT_EQ(std::ssize(values), shape.numel());
  return TensorView::contiguous(values.data(), dtype, shape);
}

inline TensorView view_of(const std::vector<int32_t>& values) {
  return view_of(values, Dtype::kI32, {std::ssize(values)});
}

template <typename T = int32_t>
std::vector<T> values_of(const Tensor& tensor) {
  const T* first = static_cast<const T*>(tensor.data);
  return {first, first + tensor.numel()};
}

/// Sets an environment variable for a while.
class ScopedEnv {
 public:
  ScopedEnv(const char* name, const std::string& value);
  ScopedEnv(const ScopedEnv&) = delete;
  ScopedEnv& operator=(const ScopedEnv&) = delete;
  ~ScopedEnv();

 private:
  const char* name_;
  std::optional<std::string> saved_;
};

/// Where the plugins of examples/store_backend and future_plugin.cpp are.
std::string test_plugin_folder(const std::string& name);

int64_t private_mapped_bytes();

/// What this process holds.
struct Holdings {
  static Holdings now();

  int64_t descriptors = 0;
  int64_t threads = 0;
  int64_t shared_mappings = 0;

  bool operator==(const Holdings&) const = default;
};

void PrintTo(const Holdings& holdings, std::ostream* out);

/// How often this thread has called operator new.
int64_t allocation_count();
/// Makes the call that raises allocation_count() to `count` throw.
void fail_allocation(int64_t count);

}  // namespace lockstep::comm
