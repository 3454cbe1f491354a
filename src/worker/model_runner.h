#pragma once

#include <memory>
#include <optional>

#include "worker/host_detour.h"

namespace lockstep::worker {

/// Holds one rank's memory and compiled programs, and runs steps with them.
class ModelRunner {
 public:
  /// The weights' memory is reserved, but left for a WeightStore to fill.
  ModelRunner(const models::ModelSpec& spec, const EngineOptions& options, const EnginePlan& plan,
              Platform& platform, comm::Coordinator& tp);

  Region& weight_memory() { return weights_; }
  const weights::WeightTable& weight_table() const { return share_.weights(); }

  /// All ranks of the group call it with one plan. The first gets the results of its samples and
  /// then of its hosted samples, and is the only one to call `process`.
  Samples run(const sched::StepPlan& plan, const ProcessLogits& process = {});

  /// Gives back all but the weights: KV cache, scratch memory, programs and the device group.
  void sleep();
  /// Collective.
  void wake();

 private:
  ModelRunner(const models::ModelSpec& spec, const EngineOptions& options, const EnginePlan& plan,
              Platform& platform, comm::Coordinator& tp, const ModelShare& sizes);

  void prepare_cache(const sched::StepPlan& plan);
  void sample(const sched::StepPlan& plan, std::span<const SampleRow> rows, Samples& all);

  Platform& platform_;
  comm::Coordinator& tp_;
  CompileOptions compile_options_;
  size_t kv_block_bytes_;
  Region weights_;
  Region kv_cache_;
  Region hidden_;
  SampleReader reader_;
  ModelShare share_;
  std::unique_ptr<Executable> body_;
  std::unique_ptr<Executable> head_;
  std::optional<HostDetour> detour_;  // Made when first needed.
};

}  // namespace lockstep::worker
