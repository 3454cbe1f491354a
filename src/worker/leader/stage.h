#pragma once

#include "worker/step/model_runner.h"
#include "worker/update/controller.h"

namespace lockstep::worker {

/// Keeps the tensor-parallel ranks of one stage in step. The first makes the calls below, which it
/// passes on as orders, and the others follow().
class Stage {
 public:
  Stage(comm::Coordinator& tp, ModelRunner& runner, Controller& controller, bool runs_ahead)
      : tp_(tp), runner_(runner), controller_(controller), runs_ahead_(runs_ahead) {}

  /// As in ModelRunner and Controller.
  ModelRunner::Ticket submit(const sched::StepPlan& plan, const ProcessLogits& process,
                             const AwaitMasks& await_masks);
  Samples collect(ModelRunner::Ticket ticket);
  Status execute(const Control& control);
  const ExpertStats& expert_stats() { return runner_.balancer().stats(); }
  void close() { tp_.queue().close(); }

  /// Returns once the first rank has closed.
  void follow();

 private:
  template <typename Kind>
  void give(const Kind& order);

  comm::Coordinator& tp_;
  ModelRunner& runner_;
  Controller& controller_;
  bool runs_ahead_;  // If not, the others collect each step at once, without an order.
};

}  // namespace lockstep::worker
