#include "launch.h"

#include "arithmetic.h"
#include "views.h"

namespace lockstep::aten {
namespace {

at::ScalarType held_as(const ValueType& type) {
  return type.dtype == Dtype::kI8 ? at::kFloat : to_scalar_type(type.dtype);
}

}  // namespace

int64_t Launch::all_rows(const ValueType& type) const {
  return type.output_rows ? std::ssize(batch.output_rows) : batch.rows();
}

Launch::Rows Launch::rows_of(const ValueType& type) const {
  if (!type.own_rows) return {0, all_rows(type)};
  const std::vector<int64_t> shares = even_shares(all_rows(type), program.group_size);
  return {std::reduce(shares.begin(), shares.begin() + program.rank), shares[program.rank]};
}

at::Tensor Call::empty_output() const {
  const ValueType& type = output_type();
  return at::empty({launch.rows_of(type).count, type.width},
                   launch.accelerator.options(held_as(type)));
}

at::Tensor Call::as_output(const at::Tensor& result) const {
  return result.to(held_as(output_type()));
}

}  // namespace lockstep::aten
