#pragma once

#include <optional>

#include "lockstep/comm/coordinator.h"
#include "lockstep/plugin/platform.h"

namespace lockstep::worker {

/// The groups that one rank's steps run on.
class RankGroups {
 public:
  /// All ranks of the world make theirs together, and throw the same error if any cannot.
  RankGroups(comm::World& world, comm::Group& everyone, const EngineOptions& options,
             bool has_experts, Platform& platform, int local_rank);

  comm::Coordinator& tp() { return *tp_; }
  /// The ranks that have this one's place in each stage. Only in a pipeline.
  comm::Coordinator& pp() { return *pp_; }
  /// All stages' ranks.
  comm::Group& replica() { return (replica_ ? replica_ : tp_)->host_group(); }
  /// The ranks that hold the same part of different experts. Only with load balancing.
  comm::Group& eplb() { return eplb_->host_group(); }

  /// For another group on the backend of the device groups.
  const comm::GroupOptions& device_options() const { return device_; }
  /// With the groups filled in.
  CompileOptions compile_options();
  void suspend();
  /// Collective.
  void resume();

  /// Collective. Batch::most_rows, for a launch of the body in which this replica has `rows`.
  int64_t most_rows(int64_t rows);
  /// Collective, after a step's launches. Fails the job unless all ranks have made the same calls.
  /// A platform that does not run ahead must have been synchronized.
  void check_step();
  /// Where the platform runs ahead, a wait for it cannot tell which peer it lacks. So the members
  /// first meet on the host, which names a rank that has not queued the same work.
  void check_queued(comm::Coordinator& group);
  /// For when a wait for the platform has thrown CommError. A device group that has failed throws
  /// the job's cause, for which it gives the watcher time.
  void throw_if_failed();

 private:
  bool has_host_backend() const;

  bool runs_ahead_;
  comm::GroupOptions device_;
  std::optional<comm::Coordinator> tp_;
  std::optional<comm::Coordinator> pp_;
  std::optional<comm::Coordinator> replica_;
  std::optional<comm::Coordinator> mc2_;
  std::optional<comm::Coordinator> etp_;
  std::optional<comm::Coordinator> eplb_;
  std::vector<comm::Coordinator*> with_devices_;
};

}  // namespace lockstep::worker
