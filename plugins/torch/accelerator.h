#pragma once

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <lockstep/error.h>
#include <lockstep/tensor.h>

#include <vector>

namespace lockstep::aten {

/// One device of the vendor's, which may be the CPU. Work goes to the calling thread's stream.
class Accelerator {
 public:
  /// Throws InvalidArgument if this process sees no such device.
  explicit Accelerator(int index);

  const at::Device& device() const { return device_; }
  bool is_host() const { return device_.is_cpu(); }
  at::TensorOptions options(at::ScalarType type) const { return at::device(device_).dtype(type); }

  /// Every call from the library goes through here. It shields the work from the modes that a
  /// trainer has set, and turns torch's exceptions into ours.
  template <typename Action>
  auto run(const Action& action) const {
    try {
      const c10::InferenceMode no_gradients;
      const at::NoTF32Guard full_precision;
      const c10::DeviceGuard current(device_);
      return action();
    } catch (const c10::Error& error) {
      throw Error(c10::str("torch failed on ", device_, ": ", error.what_without_backtrace()));
    }
  }

  /// Waits for no queued work.
  template <typename T>
  at::Tensor upload(const std::vector<T>& values) const {
    return upload(values.data(), std::ssize(values), c10::CppTypeToScalarType<T>::value);
  }

  void synchronize() const;

  /// These two are for a device other than the CPU.
  size_t free_memory() const;
  void return_cached_memory() const;

 private:
  at::Tensor upload(const void* values, int64_t count, at::ScalarType type) const;

  at::Device device_;
};

}  // namespace lockstep::aten
