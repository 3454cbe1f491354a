// The collectives of a program. Every rank skips one that has no rows.

#include "arithmetic.h"
#include "ops/ops.h"
#include "views.h"

namespace lockstep::aten {
namespace {

std::vector<TensorView> rows_by_rank(const Launch& launch, const at::Tensor& matrix) {
  return split_view(matrix, 0, even_shares(matrix.size(0), launch.program.group_size));
}

}  // namespace

at::Tensor evaluate(const op::AllReduce& /*reduce*/, const Call& call) {
  at::Tensor sum = call.empty_output();
  if (sum.size(0) == 0) return sum;
  call.launch.options.group->all_reduce(view_of(sum), view_of(call.input()), ReduceOp::kSum);
  return sum;
}

at::Tensor evaluate(const op::AllGather& gather, const Call& call) {
  at::Tensor all = call.empty_output();
  if (all.size(0) == 0) return all;
  call.launch.options.group->all_gather(split_view(all, 1, gather.widths), view_of(call.input()));
  return all;
}

at::Tensor evaluate(const op::AllToAll& exchange, const Call& call) {
  at::Tensor own = call.empty_output();
  if (call.input().size(0) == 0) return own;
  call.launch.options.group->all_to_all(split_view(own, 1, exchange.widths),
                                        rows_by_rank(call.launch, call.input()));
  return own;
}

at::Tensor evaluate(const op::JoinRows& /*join*/, const Call& call) {
  at::Tensor all = call.empty_output();
  if (all.size(0) == 0) return all;
  call.launch.options.group->all_gather(rows_by_rank(call.launch, all), view_of(call.input()));
  return all;
}

}  // namespace lockstep::aten
