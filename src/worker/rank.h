#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "lockstep/comm/coordinator.h"
#include "worker/agreement.h"
#include "worker/controller.h"
#include "worker/replica.h"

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
  bool is_leader() const { return mesh_.tp_rank(world_.rank()) == 0; }

  /// Schedules the replica's requests until the mailbox is closed.
  void lead(Mailbox<Command>& commands, std::function<void(Report)> report);
  /// Follows the leader's orders until it has ended.
  void follow();

 private:
  PlatformOptions share_host();
  void agree_on_plan();
  void make_tp_group(int local_rank);
  sched::Scheduler::Limits scheduler_limits() const;

  comm::World& world_;
  EngineOptions options_;
  comm::Mesh mesh_;
  comm::Group everyone_;
  models::ModelSpec spec_;
  EnginePlan plan_;
  std::shared_ptr<const text::Tokenizer> tokenizer_;
  std::unique_ptr<Platform> platform_;
  std::optional<comm::Coordinator> tp_;
  std::optional<ModelRunner> runner_;
  std::optional<WeightStore> weights_;
  std::optional<Controller> controller_;
};

}  // namespace lockstep::worker
