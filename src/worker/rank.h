#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "lockstep/comm/coordinator.h"
#include "weights/files/model_folder.h"
#include "worker/leader/replica.h"
#include "worker/peers/agreement.h"
#include "worker/resource_plan.h"
#include "worker/update/controller.h"
#include "worker/update/weight_sharing.h"

namespace lockstep::worker {

using PlatformFactory = std::function<std::unique_ptr<Platform>(const PlatformOptions&)>;
using TokenizerSource = std::function<std::shared_ptr<const text::Tokenizer>()>;

/// One rank of an engine. All ranks of the world construct theirs together, and throw the same
/// InvalidArgument or ModelError if any cannot start.
class Rank {
 public:
  /// `options.model` is a folder. Only a replica's leader asks for the tokenizer. `caller` is null
  /// in a process that has no Engine.
  Rank(comm::World& world, EngineOptions options, const PlatformFactory& make_platform,
       const TokenizerSource& get_tokenizer, CallerPort* caller);

  /// In place of the constructor, for a rank that knows already that it cannot start.
  [[noreturn]] static void refuse(comm::World& world, const Refusal& refusal);

  const EnginePlan& plan() const { return plan_; }
  /// What only a rank knows: the experts' load and the time in each op.
  void add_stats(EngineStats& stats);
  bool is_leader() const { return world_.rank() % options_.replica_size() == 0; }
  bool shares_experts() const {
    return spec_.uses_experts(options_) && options_.data_parallel_size > 1;
  }

  /// Schedules the replica's requests until the mailbox is closed. That must outlive the rank.
  void lead(Mailbox<Command>& commands, std::function<void(Report)> report);
  /// Follows the leader's orders until it has ended.
  void follow();

 private:
  PlatformOptions share_host();
  AdapterConfigs agree_on_adapters(bool has_engine);
  void agree_on_plan(const AdapterConfigs& adapters);
  void find_weight_sharers();
  void add_tokenizer_eos();
  void join_pipeline();
  void start_trace();
  void finish_trace();
  comm::Group& driven();
  const image::Processor* image_processor() const {
    return image_processor_ ? &*image_processor_ : nullptr;
  }
  Replica::Config replica_config(std::function<void(Report)> report);
  sched::Scheduler::Limits scheduler_limits() const;

  comm::World& world_;
  EngineOptions options_;
  comm::Mesh mesh_;
  comm::Group everyone_;
  std::optional<weights::ModelFolder> folder_;
  models::ModelSpec spec_;
  std::optional<image::Processor> image_processor_;
  EnginePlan plan_;
  std::shared_ptr<const text::Tokenizer> tokenizer_;
  std::unique_ptr<Platform> platform_;
  std::optional<WeightSharing> sharing_;
  std::optional<RankGroups> groups_;
  std::optional<ModelRunner> runner_;
  std::optional<WeightStore> weights_;
  std::optional<AdapterStore> adapters_;
  std::optional<Controller> controller_;
  std::optional<Stage> stage_;
  std::optional<Pipeline> pipeline_;  // On each stage's first rank.
  std::optional<ReplicaSync>
      sync_;  // Kept, so that peers hear of a failure before they see it close.
};

}  // namespace lockstep::worker
