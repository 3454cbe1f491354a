#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "lockstep/export.h"

namespace lockstep {

/// kF8 is float8_e4m3fn, which can be moved but not reduced.
enum class Dtype : uint8_t { kF32, kF64, kF16, kBF16, kI8, kU8, kI32, kI64, kF8 };

constexpr size_t size_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::kF8:
    case Dtype::kI8:
    case Dtype::kU8: return 1;
    case Dtype::kF16:
    case Dtype::kBF16: return 2;
    case Dtype::kF32:
    case Dtype::kI32: return 4;
    case Dtype::kF64:
    case Dtype::kI64: break;
  }
  return 8;
}

/// torch's name for it, such as "bfloat16".
LOCKSTEP_API std::string_view to_string(Dtype dtype);

/// One number per axis: extents, strides or offsets. Never allocates.
class LOCKSTEP_API Shape {
 public:
  static constexpr int kMaxDims = 8;

  Shape() = default;
  Shape(std::initializer_list<int64_t> dims) : Shape(std::span(dims.begin(), dims.size())) {}
  /// Throws InvalidArgument past kMaxDims.
  explicit Shape(std::span<const int64_t> dims);
  static Shape filled(int ndim, int64_t value);

  int ndim() const { return ndim_; }
  int64_t numel() const;
  int64_t& operator[](int axis) { return dims_[axis]; }
  int64_t operator[](int axis) const { return dims_[axis]; }
  const int64_t* begin() const { return dims_; }
  const int64_t* end() const { return dims_ + ndim_; }
  bool operator==(const Shape&) const = default;

 private:
  int64_t dims_[kMaxDims] = {};
  int ndim_ = 0;
};

/// "[2, 3]"
LOCKSTEP_API std::string to_string(const Shape& shape);

/// Whose memory an address is in, by DLPack's numbers. By default the host's.
struct Device {
  static constexpr int32_t kHost = 1;
  static constexpr int32_t kCuda = 2;
  static constexpr int32_t kOther = 12;  ///< One without a number of its own, such as an NPU.

  int32_t type = kHost;
  int32_t index = 0;

  bool is_host() const { return type == kHost; }
  /// Whether code for this device can use memory of that one. All can use the host's.
  bool reaches(const Device& other) const { return other.is_host() || other.type == type; }
};

/// "the host", or "CUDA device 1"
LOCKSTEP_API std::string to_string(const Device& device);

/// Somebody else's memory, seen as a strided array. Strides count elements.
struct LOCKSTEP_API TensorView {
  void* data = nullptr;
  Dtype dtype = Dtype::kF32;
  Shape shape;
  Shape strides;
  /// Only that device's platform and its backends can read what is not on the host.
  Device device;

  /// A row-major view of host memory.
  static TensorView contiguous(const void* data, Dtype dtype, const Shape& shape);

  int ndim() const { return shape.ndim(); }
  int64_t numel() const { return shape.numel(); }
  size_t nbytes() const { return static_cast<size_t>(numel()) * size_of(dtype); }
  bool is_contiguous() const;
  /// `length` entries of one axis, from `start`.
  TensorView narrow(int axis, int64_t start, int64_t length) const;
};

}  // namespace lockstep
