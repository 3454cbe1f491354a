#include "ops/ops.h"
#include "ops/ranking.h"
#include "weights.h"

namespace lockstep::aten {
namespace {

at::Tensor drop_groups(const op::Route& route, const at::Tensor& merits) {
  const at::Tensor groups = merits.unflatten(1, {route.groups, -1});
  const at::Tensor group_merits = Ranking(groups).values.narrow(2, 0, route.group_top).sum(2);
  const at::Tensor is_dropped = at::ones_like(group_merits, at::kBool)
                                    .scatter_(1, Ranking(group_merits).best(route.kept_groups), 0);
  return groups.masked_fill(is_dropped.unsqueeze(2), -INFINITY).flatten(1);
}

}  // namespace

at::Tensor evaluate(const op::Route& route, const Call& call) {
  constexpr float kTiny = 1e-20F;  // As in transformers: a sum of zeros must not divide.
  const at::Tensor scores =
      route.score == op::Route::Score::kSigmoid ? call.input().sigmoid() : call.input().softmax(1);
  at::Tensor merits = route.bias ? scores + elements_of(call.launch.memory, *route.bias) : scores;
  if (route.kept_groups < route.groups) merits = drop_groups(route, merits);

  const at::Tensor experts = Ranking(merits).best(route.top_k);
  at::Tensor weights = scores.gather(1, experts);
  if (route.normalises) weights = weights / (weights.sum(1, /*keepdim=*/true) + kTiny);
  return at::cat({experts.to(at::kFloat), weights * route.scale}, 1);
}

}  // namespace lockstep::aten
