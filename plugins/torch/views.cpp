#include "views.h"

#include <algorithm>

#include "vendor.h"

namespace lockstep::aten {
namespace {

using DtypePair = std::pair<Dtype, at::ScalarType>;

constexpr DtypePair kDtypes[] = {
    {Dtype::kF32, at::kFloat},     {Dtype::kF64, at::kDouble}, {Dtype::kF16, at::kHalf},
    {Dtype::kBF16, at::kBFloat16}, {Dtype::kI8, at::kChar},    {Dtype::kU8, at::kByte},
    {Dtype::kI32, at::kInt},       {Dtype::kI64, at::kLong},   {Dtype::kF8, at::kFloat8_e4m3fn}};

// ATen has no negative strides, so those axes are turned round.
struct Borrowed {
  explicit Borrowed(TensorView view) {
    for (int axis = 0; axis < view.ndim(); ++axis) {
      if (view.strides[axis] >= 0) continue;
      view.data = view.narrow(axis, view.shape[axis] - 1, 1).data;
      view.strides[axis] = -view.strides[axis];
      reversed_axes.push_back(axis);
    }
    if (!view.device.is_host() && vendor().borrow != nullptr) {
      tensor = vendor().borrow(view);
      return;
    }
    const auto index = static_cast<c10::DeviceIndex>(view.device.index);
    const at::Device device =
        view.device.is_host() ? at::Device(at::kCPU) : at::Device(vendor().device_type, index);
    tensor = at::for_blob(view.data, to_sizes(view.shape))
                 .strides(to_sizes(view.strides))
                 .options(at::device(device).dtype(to_scalar_type(view.dtype)))
                 .target_device(device)
                 .make_tensor();
  }

  at::Tensor turn(const at::Tensor& values) const {
    return reversed_axes.empty() ? values : values.flip(reversed_axes);
  }

  at::Tensor tensor;
  std::vector<int64_t> reversed_axes;
};

}  // namespace

at::ScalarType to_scalar_type(Dtype dtype) {
  return std::ranges::find(kDtypes, dtype, &DtypePair::first)->second;
}

Device to_device(const at::Device& device) {
  if (device.is_cpu()) return {};
  return {device.is_cuda() ? Device::kCuda : Device::kOther, device.index()};
}

TensorView view_of(const at::Tensor& tensor) {
  return {tensor.data_ptr(),
          std::ranges::find(kDtypes, tensor.scalar_type(), &DtypePair::second)->first,
          Shape(std::span(tensor.sizes().data(), tensor.dim())),
          Shape(std::span(tensor.strides().data(), tensor.dim())), to_device(tensor.device())};
}

std::vector<TensorView> split_view(const at::Tensor& matrix, int axis, at::IntArrayRef extents) {
  const TensorView whole = view_of(matrix);
  std::vector<TensorView> parts;
  int64_t start = 0;
  for (const int64_t extent : extents) {
    parts.push_back(whole.narrow(axis, start, extent));
    start += extent;
  }
  return parts;
}

at::Tensor read_view(const TensorView& view) {
  if (view.numel() == 0) return at::empty(to_sizes(view.shape), to_scalar_type(view.dtype));
  const Borrowed borrowed(view);
  return borrowed.turn(borrowed.tensor);
}

void write_view(const TensorView& view, const at::Tensor& values) {
  if (view.numel() == 0) return;
  const Borrowed borrowed(view);
  borrowed.tensor.copy_(borrowed.turn(values));
}

}  // namespace lockstep::aten
