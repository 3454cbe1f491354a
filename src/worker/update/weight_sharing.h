#pragma once

#include <optional>
#include <vector>

#include "base/os/fd.h"
#include "lockstep/comm/group.h"
#include "platform/region.h"
#include "weights/load/loader.h"

namespace lockstep::worker {

/// Finds the ranks that can hold one copy of their weights between them, and gives them its file.
class WeightSharing {
 public:
  /// Ranks share if theirs are equal, and they run on the same NUMA nodes.
  struct Holding {
    int host = 0;
    int place_in_replica = 0;
  };

  /// Collective. A rank that passes nothing, or that the file does not reach, keeps its own copy.
  WeightSharing(comm::Group& everyone, const std::optional<Holding>& holding);

  /// For each rank, how many ranks have its copy, itself included.
  const std::vector<int>& sharers() const { return sharers_; }
  weights::Portion portion() const { return portion_; }

  /// Closes the file, so that a process that is forked later does not keep the memory alive.
  void back(Platform& platform, const Region& weights);

 private:
  Fd file_;
  std::vector<int> sharers_;
  weights::Portion portion_;
};

}  // namespace lockstep::worker
