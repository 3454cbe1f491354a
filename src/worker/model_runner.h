#pragma once

#include <map>
#include <memory>
#include <optional>

#include "worker/expert_balancer.h"
#include "worker/host_detour.h"
#include "worker/op_profile.h"
#include "worker/tile_encoder.h"

namespace lockstep::worker {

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

  /// All ranks of the replica call it with one plan, and where replicas share experts, all of those
  /// with their own. The first gets the results of its samples and then of its hosted samples, and
  /// is the only one to call `process`.
  Samples run(sched::StepPlan plan, const ProcessLogits& process = {});

  /// Gives back all but the weights: KV cache, scratch memory, programs and the device groups.
  void sleep();
  /// Collective.
  void wake();
  /// Collective, for when the adapters have changed. Asleep, it leaves the work to wake().
  void recompile();

 private:
  struct Programs {
    std::unique_ptr<Executable> body;
    std::unique_ptr<Executable> head;
  };

  ModelRunner(const models::ModelSpec& spec, const EngineOptions& options, const EnginePlan& plan,
              Platform& platform, RankGroups& groups, const image::Processor* images,
              const ModelShare& sizes);

  void compile();
  void drop_programs();
  void prepare_cache(const sched::StepPlan& plan);
  void encode_tiles(const sched::StepPlan& plan);
  Samples sample(Executable& head, const sched::StepPlan& plan);

  Platform& platform_;
  RankGroups& groups_;
  const image::Processor* images_;
  OpProfile profile_;
  CompileOptions compile_options_;
  size_t kv_block_bytes_;
  Region weights_;
  Region kv_cache_;
  Region hidden_;
  Region tiles_;
  Region placements_;
  Region loads_;
  SampleReader reader_;
  ModelShare share_;
  ExpertBalancer balancer_;
  std::map<Role, Programs> programs_;
  std::optional<HostDetour> detour_;  // These two are made when first needed.
  std::optional<TileEncoder> encoder_;
};

}  // namespace lockstep::worker
