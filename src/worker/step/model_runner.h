#pragma once

#include <map>
#include <memory>
#include <optional>

#include "worker/step/cache_memory.h"
#include "worker/step/expert_balancer.h"
#include "worker/step/image_encoder.h"
#include "worker/step/logits_processing.h"
#include "worker/step/op_profile.h"
#include "worker/step/stage_link.h"

namespace lockstep::worker {

/// Returns the masks that a plan awaits. It may collect earlier steps.
using AwaitMasks = std::function<std::vector<MaskWord>()>;

/// Holds one rank's memory and compiled programs, and runs steps with them.
class ModelRunner {
 public:
  /// The weights' memory is reserved, but left for a WeightStore to fill. `images` is null if no
  /// request can have any.
  ModelRunner(const models::ModelSpec& spec, const EngineOptions& options, const EnginePlan& plan,
              Platform& platform, RankGroups& groups, const image::Processor* images);

  Region& weight_memory() { return weights_; }
  const weights::WeightTable& weight_table() const { return share_.weights(); }
  layers::LoraSites& lora_sites() { return share_.lora_sites(); }
  ExpertBalancer& balancer() { return balancer_; }
  OpProfile& profile() { return profile_; }

  /// A step that has been queued. It is destroyed before its runner.
  struct Ticket {
    bool is_mostly_prefill = false;
    std::vector<SampleReader::Pending> launches;
    Samples processed;
    std::unique_ptr<Download> loads;
    RouteReader::Pending routes;
    std::unique_ptr<Download> end;  ///< For a step that has nothing else to wait for.
  };

  /// Queues a step. All ranks of the replica call it with the same plan. Replicas that share
  /// experts must each submit a step too, with a plan of their own. Only the last stage's first
  /// rank calls `process`. If the platform runs ahead, it waits for the platform only to process
  /// logits, to move experts, to hand over through host memory, or in `await_masks`.
  Ticket submit(sched::StepPlan plan, const ProcessLogits& process = {},
                const AwaitMasks& await_masks = {});
  /// Waits for a step, but for no later one. The ranks of a stage collect their steps in
  /// order, and the first gets the results of the samples and then of the processor_samples. No
  /// other stage or replica takes part, so each may collect when it likes.
  Samples collect(Ticket ticket);

  /// Gives back all but the weights: KV cache, scratch memory and the device groups. This and the
  /// two below are for when no step is in flight.
  void sleep();
  /// Collective.
  void wake();
  /// Collective, for when the adapters have changed. Asleep, it leaves the work to wake().
  void recompile();

 private:
  struct Programs {
    CompiledProgram body;
    std::optional<CompiledProgram> head;
  };

  ModelRunner(const models::ModelSpec& spec, const EngineOptions& options, const EnginePlan& plan,
              Platform& platform, RankGroups& groups, const image::Processor* images,
              const ModelShare& sizes);

  void wake_programs();
  LogitsProcessing& logits_processing();
  ImageEncoder& encoder();
  Ticket launch(sched::StepPlan& plan, const AwaitMasks& await_masks);
  void take_inputs(sched::StepPlan& plan);
  void encode_tiles(const sched::StepPlan& plan);
  std::vector<SampleReader::Pending> launch_head(CompiledProgram& head,
                                                 const sched::StepPlan& plan);
  void mark_end(Ticket& ticket);

  Platform& platform_;
  PlatformTraits traits_;
  RankGroups& groups_;
  const image::Processor* images_;
  OpProfile profile_;
  CompileOptions compile_options_;

  Region weights_;
  CacheMemory caches_;
  Region hidden_;
  Region tiles_;
  Region placements_;
  Region loads_;
  Region token_slots_;
  SampleReader reader_;
  ModelShare share_;
  ExpertBalancer balancer_;
  std::optional<StageLink> link_;
  bool is_awake_ = false;
  std::map<Role, Programs> programs_;
  // These two are made when first needed, unless the platform commits at the start.
  std::optional<LogitsProcessing> processing_;
  std::optional<ImageEncoder> encoder_;
};

}  // namespace lockstep::worker
