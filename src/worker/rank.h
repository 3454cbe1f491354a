#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "lockstep/comm/coordinator.h"
#include "worker/model_runner.h"
#include "worker/replica.h"

namespace lockstep::worker {

using PlatformFactory = std::function<std::unique_ptr<Platform>(const PlatformOptions&)>;
using TokenizerSource = std::function<std::shared_ptr<const text::Tokenizer>()>;

/// One rank of an engine. All ranks of the world construct theirs together, and throw the same
/// InvalidArgument or ModelError if any cannot start.
class Rank {
 public:
  /// `options.model` is a folder. Only a replica's leader asks for the tokenizer.
  Rank(comm::World& world, EngineOptions options, const PlatformFactory& make_platform,
       const TokenizerSource& get_tokenizer);

  const EnginePlan& plan() const { return plan_; }
  int replica() const { return mesh_.dp_rank(world_.rank()); }
  bool is_leader() const { return mesh_.tp_rank(world_.rank()) == 0; }

  /// Schedules the replica's requests until the mailbox is closed.
  void lead(Mailbox<Command>& commands, std::function<void(Report)> report);
  /// Runs the leader's steps until it has ended.
  void follow();

 private:
  PlatformOptions share_host(comm::Group& everyone) const;
  void agree_on_plan(comm::Group& everyone);
  sched::Scheduler::Limits scheduler_limits() const;

  comm::World& world_;
  EngineOptions options_;
  comm::Mesh mesh_;
  models::ModelSpec spec_;
  EnginePlan plan_;
  std::shared_ptr<const text::Tokenizer> tokenizer_;
  std::unique_ptr<Platform> platform_;
  std::optional<comm::Coordinator> tp_;
  std::optional<ModelRunner> runner_;
};

}  // namespace lockstep::worker
