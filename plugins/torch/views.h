#pragma once

#include <ATen/ATen.h>
#include <lockstep/tensor.h>

/// Between the library's views and torch's tensors.
namespace lockstep::aten {

at::ScalarType to_scalar_type(Dtype dtype);
Device to_device(const at::Device& device);
inline at::IntArrayRef to_sizes(const Shape& shape) { return {shape.begin(), shape.end()}; }

TensorView view_of(const at::Tensor& tensor);
/// Cuts a matrix along an axis, for a collective.
std::vector<TensorView> split_view(const at::Tensor& matrix, int axis, at::IntArrayRef extents);

/// The view's values, where they are. Only a view that runs backwards is copied.
at::Tensor read_view(const TensorView& view);
/// `values` have the view's shape, and lie on any device.
void write_view(const TensorView& view, const at::Tensor& values);

}  // namespace lockstep::aten
