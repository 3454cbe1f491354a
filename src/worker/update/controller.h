#pragma once

#include "worker/peers/control.h"
#include "worker/step/model_runner.h"
#include "worker/update/adapter_store.h"
#include "worker/update/weight_store.h"

namespace lockstep::worker {

/// Executes control calls on one rank, together with its peers: the ranks under one driver
/// (`driven`), and all that share experts with them.
class Controller {
 public:
  /// `caller` is null in a process that has no Engine.
  Controller(ModelRunner& runner, WeightStore& weights, AdapterStore& adapters, comm::Group& driven,
             comm::Group& peers, CallerPort* caller)
      : runner_(runner),
        weights_(weights),
        adapters_(adapters),
        driven_(driven),
        peers_(peers),
        caller_(caller) {}

  /// If the ranks refuse the call, the error goes to the caller's port. This throws only if the job
  /// has failed.
  Status execute(const Control& control);

 private:
  void check_calls_agree(comm::Group& group, const LocalCall& call);
  void check_holders_reach_all(const LocalCall& call);
  void apply(const LocalCall& call, Outcome& outcome);
  void sleep(int level, MemoryTags tags);
  void wake(MemoryTags tags);

  ModelRunner& runner_;
  WeightStore& weights_;
  AdapterStore& adapters_;
  comm::Group& driven_;
  comm::Group& peers_;
  CallerPort* caller_;
  MemoryTags asleep_{false, false};
  bool is_paused_ = false;
};

}  // namespace lockstep::worker
