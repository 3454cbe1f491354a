#include "weights.h"

#include "arithmetic.h"
#include "views.h"

namespace lockstep::aten {
namespace {

// What the fastest matrix kernels want.
constexpr int64_t kWeightAlignment = 256;

Dtype element_dtype(Dtype dtype, const Shape& shape) {
  return shape.ndim() == 1 ? Dtype::kF32 : dtype;
}

size_t element_bytes(Dtype dtype, const Shape& shape) {
  return round_up(shape.numel() * size_of(element_dtype(dtype, shape)), kWeightAlignment);
}

at::Tensor cut(at::Tensor tensor, const Box& box) {
  for (int axis = 0; axis < box.extent.ndim(); ++axis)
    tensor = tensor.narrow(axis, box.offset[axis], box.extent[axis]);
  return tensor;
}

at::Tensor scales_in(const Memory& memory, const Weight& weight, const Box& box) {
  return scales_of(memory, weight).narrow(0, box.offset[0], box.extent[0]);
}

// Sums and products of int64 wrap around, as the host's do.
at::Tensor weighted_bits(const at::Tensor& rows, const at::Tensor& row_keys,
                         const at::Tensor& column_keys) {
  const bool is_half = rows.element_size() == 2;
  const int64_t mask = is_half ? 0xFFFF : 0xFFFF'FFFF;
  const at::Tensor bits =
      rows.view(is_half ? at::kShort : at::kInt).to(at::kLong).bitwise_and(mask);
  return ((bits * column_keys).sum(1) * row_keys).sum();
}

}  // namespace

size_t stored_bytes(Dtype dtype, const Shape& shape) {
  const size_t scales = dtype == Dtype::kI8 ? element_bytes(Dtype::kF32, {shape[0]}) : 0;
  return element_bytes(dtype, shape) + scales;
}

at::Tensor elements_of(const Memory& memory, const Weight& weight) {
  const at::ScalarType type = to_scalar_type(element_dtype(weight.dtype, weight.shape));
  return memory.tensor(weight.location, type, to_sizes(weight.shape));
}

at::Tensor scales_of(const Memory& memory, const Weight& weight) {
  const Location start = weight.location + element_bytes(weight.dtype, weight.shape);
  return memory.tensor(start, at::kFloat, {weight.shape[0], 1});
}

void write_box(const Memory& memory, const Weight& weight, const Box& box,
               const at::Tensor& values) {
  if (box.numel() == 0) return;
  const at::Tensor target = cut(elements_of(memory, weight), box);
  const at::Tensor near = values.to(target.device());
  if (weight.dtype != Dtype::kI8) {
    target.copy_(near.to(to_scalar_type(weight.dtype)));
    return;
  }
  const Quantized rows(near.to(at::kBFloat16).to(at::kFloat));
  target.copy_(rows.levels);
  scales_in(memory, weight, box).copy_(rows.scales);
}

at::Tensor read_box(const Memory& memory, const Weight& weight, const Box& box) {
  const at::Tensor elements = cut(elements_of(memory, weight), box);
  return weight.dtype == Dtype::kI8 ? elements * scales_in(memory, weight, box) : elements;
}

Inspection inspect_values(const at::Tensor& values, Dtype dtype, const FingerprintKeys& keys) {
  constexpr int64_t kSlabElements = 1 << 22;  // Bounds the temporaries.
  const at::Tensor matrix = values.reshape({-1, values.size(-1)});
  const at::TensorOptions integers = values.options().dtype(at::kLong);
  const auto upload = [&](const auto& list) {
    return at::tensor(std::vector<int64_t>(list.begin(), list.end()), at::kLong).to(integers);
  };
  const at::Tensor row_keys = upload(keys.rows);
  const at::Tensor column_keys = upload(keys.columns);

  at::Tensor faults = at::zeros({}, integers);
  at::Tensor fingerprint = at::zeros({}, integers);
  const int64_t step = ceil_div(kSlabElements, matrix.size(1));
  for (int64_t row = 0; row < matrix.size(0); row += step) {
    const at::Tensor slab = matrix.slice(0, row, row + step).to(to_scalar_type(dtype));
    faults += slab.isfinite().logical_not().any();
    if (!keys.rows.empty())
      fingerprint += weighted_bits(slab, row_keys.slice(0, row, row + step), column_keys);
  }
  return {faults.item<int64_t>() == 0, static_cast<uint64_t>(fingerprint.item<int64_t>())};
}

// The digest depends on these very roundings. Kernels divide by a plain number through its
// reciprocal, so the number of levels is a tensor.
Quantized::Quantized(const at::Tensor& values) {
  constexpr float kNegligible = 1e-30F;  // Keeps the inverse finite.
  const at::Tensor largest = values.abs().amax(-1, /*keepdim=*/true);
  const at::Tensor most = at::full_like(largest, 127);
  levels = (values * (most / largest).masked_fill(largest <= kNegligible, 0)).round();
  scales = largest / most;
}

}  // namespace lockstep::aten
