#include "lockstep/plugin/host_ops.h"

#include <vector>

#include "base/error.h"
#include "tensor/copy.h"
#include "tensor/reduce.h"

namespace lockstep::host_ops {
namespace {

void check_alike(const TensorView& from, const TensorView& to) {
  if (!from.device.is_host() || !to.device.is_host())
    fail<InvalidArgument>("host_ops works on host memory alone");
  if (from.dtype == to.dtype && from.shape == to.shape) return;
  fail<InvalidArgument>("{} {} doesn't fit into {} {}", to_string(from.dtype),
                        to_string(from.shape), to_string(to.dtype), to_string(to.shape));
}

}  // namespace

void copy(const TensorView& from, const TensorView& to) {
  check_alike(from, to);
  copy_bytes(from, to);
}

void reduce(std::span<const TensorView> inputs, const TensorView& output, ReduceOp op) {
  if (inputs.empty()) fail<InvalidArgument>("a reduction needs an input");
  std::vector<const std::byte*> terms;
  for (const TensorView& input : inputs) {
    check_alike(input, output);
    if (!input.is_contiguous() || !output.is_contiguous()) {
      fail<InvalidArgument>("a reduction needs contiguous tensors");
    }
    terms.push_back(static_cast<const std::byte*>(input.data));
  }
  if (inputs.size() == 1) return copy_bytes(inputs[0], output);
  lockstep::reduce(terms, static_cast<std::byte*>(output.data), output.nbytes(), output.dtype, op);
}

}  // namespace lockstep::host_ops
