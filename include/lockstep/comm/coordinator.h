#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/comm/group.h"
#include "lockstep/comm/mesh.h"
#include "lockstep/comm/message_queue.h"
#include "lockstep/comm/world.h"
#include "lockstep/export.h"

namespace lockstep::comm {

struct CoordinatorOptions {
  std::string name = "anonymous";
  int local_rank = 0;
  /// The device group's. The host group takes "shm" or "gloo" from here, and is otherwise "auto".
  GroupOptions device;
  bool use_device_communicator = true;
  /// A queue from the first member to the others.
  bool use_message_queue = false;
  QueueOptions queue;
};

/// This rank's group along one axis of a job: a host group of its own, a device group whose
/// communicator equal groups share, and a message queue.
class LOCKSTEP_API Coordinator {
 public:
  /// `group_ranks` partitions the world. All ranks make their coordinators in one order. If any
  /// member fails, all of them undo everything and throw.
  Coordinator(World& world, const RankLists& group_ranks, const CoordinatorOptions& options = {});
  Coordinator(Coordinator&&) noexcept;
  Coordinator& operator=(Coordinator&&) noexcept;
  ~Coordinator();

  /// "tp:0" for the world's first coordinator called "tp".
  const std::string& unique_name() const;
  int size() const;
  int rank_in_group() const;
  int local_rank() const;

  /// These are ranks in the world. Next and previous wrap around.
  int rank() const;
  const std::vector<int>& ranks() const;
  int first_rank() const;
  int last_rank() const;
  int next_rank() const;
  int previous_rank() const;

  Group& host_group();
  /// These throw InvalidArgument if the options didn't ask for one.
  Group& device_group();
  MessageQueue& queue();

  /// A platform's own backend carries no checks. This collective on the host group fails the job
  /// unless all members have made the same collectives on the device group.
  void check_device_calls();

  /// Releases the device group's communicator. Local. Returns whether there was one.
  bool suspend();
  /// Makes it again, in place. Collective. Returns false if it is there already.
  bool resume();

  /// Closes the queue and the groups. Never waits for a peer, and may be repeated.
  void close();

 private:
  struct LOCKSTEP_HIDDEN Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep::comm
