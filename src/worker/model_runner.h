#pragma once

#include <functional>
#include <memory>

#include "lockstep/comm/coordinator.h"
#include "platform/region.h"
#include "worker/messages.h"
#include "worker/model_share.h"

namespace lockstep::worker {

/// Holds one rank's weights and KV cache, and runs steps on them.
class ModelRunner {
 public:
  ModelRunner(const models::ModelSpec& spec, const EngineOptions& options, const EnginePlan& plan,
              Platform& platform, comm::Coordinator& tp);

  /// `poll` is called often, and may throw.
  void load_weights(const EngineOptions& options, const std::function<void()>& poll);

  /// All ranks of the group call it with one plan. The first gets the results, the others nothing.
  Samples run(const sched::StepPlan& plan);

 private:
  ModelRunner(const models::ModelSpec& spec, const EngineOptions& options, const EnginePlan& plan,
              Platform& platform, comm::Coordinator& tp, const ModelShare& sizes);

  void prepare_cache(const sched::StepPlan& plan);
  Samples sample_own_rows(const Batch& batch);
  void gather(const Samples& own, Samples& all);

  Platform& platform_;
  comm::Coordinator& tp_;
  size_t kv_block_bytes_;
  Region weights_;
  Region kv_cache_;
  Region hidden_;
  Region results_;
  Region top_logprobs_;
  ModelShare share_;
  std::unique_ptr<Executable> body_;
  std::unique_ptr<Executable> head_;
};

}  // namespace lockstep::worker
