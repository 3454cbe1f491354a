#pragma once

#include <span>
#include <vector>

#include "sched/step_plan.h"

namespace lockstep::sched {

/// The experts that each token chose, kept on the host by the place of the token's KV. So they are
/// shared, copied and found in the prefix cache just as that KV is.
class RouteCache {
 public:
  /// Takes the steps in the order in which they ran. `routes` is of the plan's rows.
  void add(const StepPlan& plan, const RoutedExperts& routes);
  /// Of some positions of the sequence that has `row` in the plan that was added last.
  RoutedExperts read(const StepPlan& plan, int32_t row, int begin, int end) const;

 private:
  size_t token_size() const { return size_t{1} * layers_ * top_k_; }
  size_t place(const StepPlan& plan, const Chunk& chunk, int position) const;

  int layers_ = 0;
  int top_k_ = 0;
  std::vector<int16_t> ids_;
};

}  // namespace lockstep::sched
