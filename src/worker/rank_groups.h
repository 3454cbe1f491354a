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
  /// The ranks that hold the same part of different experts. Only with load balancing.
  comm::Group& eplb() { return eplb_->host_group(); }

  /// For another group on the backend of the device groups.
  const comm::GroupOptions& device_options() const { return device_; }
  /// With the groups filled in.
  CompileOptions compile_options();
  void suspend();
  /// These two are collective.
  void resume();
  void check_device_calls();

 private:
  comm::GroupOptions device_;
  std::optional<comm::Coordinator> tp_;
  std::optional<comm::Coordinator> mc2_;
  std::optional<comm::Coordinator> etp_;
  std::optional<comm::Coordinator> eplb_;
  std::vector<comm::Coordinator*> with_devices_;
};

}  // namespace lockstep::worker
