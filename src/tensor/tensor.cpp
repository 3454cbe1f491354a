#include "lockstep/tensor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"

namespace lockstep {
namespace {

int checked_ndim(size_t ndim) {
  if (ndim > Shape::kMaxDims) {
    fail<InvalidArgument>("a tensor has {} dimensions; the limit is {}", ndim, Shape::kMaxDims);
  }
  return static_cast<int>(ndim);
}

}  // namespace

std::string_view to_string(Dtype dtype) {
  switch (dtype) {
    case Dtype::kF32: return "float32";
    case Dtype::kF64: return "float64";
    case Dtype::kF16: return "float16";
    case Dtype::kBF16: return "bfloat16";
    case Dtype::kI8: return "int8";
    case Dtype::kU8: return "uint8";
    case Dtype::kI32: return "int32";
    case Dtype::kI64: return "int64";
    case Dtype::kF8: return "float8_e4m3fn";
  }
  return "unknown";
}

Shape::Shape(std::span<const int64_t> dims) : ndim_(checked_ndim(dims.size())) {
  std::ranges::copy(dims, dims_);
}

Shape Shape::filled(int ndim, int64_t value) {
  Shape shape;
  shape.ndim_ = checked_ndim(ndim);
  std::fill_n(shape.dims_, ndim, value);
  return shape;
}

int64_t Shape::numel() const {
  int64_t count = 1;
  for (const int64_t extent : *this) count *= extent;
  return count;
}

std::string to_string(const Shape& shape) {
  return fmt::format("[{}]", fmt::join(shape.begin(), shape.end(), ", "));
}

std::string to_string(const Device& device) {
  if (device.is_host()) return "the host";
  if (device.type == Device::kCuda) return fmt::format("CUDA device {}", device.index);
  return fmt::format("device {} of DLPack's type {}", device.index, device.type);
}

TensorView TensorView::contiguous(const void* data, Dtype dtype, const Shape& shape) {
  TensorView view{const_cast<void*>(data), dtype, shape, shape};
  int64_t stride = 1;
  for (int axis = shape.ndim() - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= shape[axis];
  }
  return view;
}

bool TensorView::is_contiguous() const {
  int64_t stride = 1;
  for (int axis = ndim() - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != stride) return numel() == 0;
    stride *= shape[axis];
  }
  return true;
}

TensorView TensorView::narrow(int axis, int64_t start, int64_t length) const {
  if (axis < 0 || axis >= ndim() || start < 0 || length < 0 || length > shape[axis] - start) {
    fail<InvalidArgument>("{} entries from {} on axis {} lie outside the shape {}", length, start,
                          axis, to_string(shape));
  }
  TensorView part = *this;
  part.shape[axis] = length;
  if (part.numel() > 0) {
    const auto element = static_cast<int64_t>(size_of(dtype));
    part.data = static_cast<std::byte*>(data) + start * strides[axis] * element;
  }
  return part;
}

}  // namespace lockstep
