#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/comm/store.h"
#include "lockstep/export.h"

namespace lockstep::comm {

struct WorldOptions {
  /// Where the store is.
  std::string host = "127.0.0.1";
  int port = 0;
  int rank = 0;
  int size = 1;
  /// How long a rank waits for a peer to connect, to join a collective or to show a sign of life.
  Seconds timeout = kDefaultTimeout;
  /// After this long, a rank that waits in a collective logs whom it waits for.
  Seconds warn_after{30};
  /// Keeps apart the jobs that use one store at the same time.
  std::string prefix;
  /// Whether rank 0 serves the store if nobody does yet.
  bool serve_store = true;
  /// Called once with the first cause of a failure, from any thread. It must not block, throw or
  /// close the world.
  std::function<void(const std::string& cause)> on_failure;
  /// Every rank proves that it holds this before it may join. The default is LOCKSTEP_JOB_SECRET.
  /// Without either, the ranks of one host and user trust each other, and those of different hosts
  /// need the same launcher; see docs/reference/process-groups.md.
  std::string secret;
};

/// One rank's membership of a job. It watches every other rank on a thread of its own. The first
/// failure anywhere makes every group and queue of every rank throw CommError with its cause.
///
/// All methods may be called from any thread. Groups and queues may outlive their world, closed.
class LOCKSTEP_API World {
 public:
  struct Deferred {};

  /// Returns when all ranks have connected. A world of one rank needs no store.
  explicit World(WorldOptions options);
  /// Leaves the waiting to connect(), which fail() and close() can interrupt.
  World(WorldOptions options, Deferred);
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  void connect();

  int rank() const;
  int size() const;
  /// The ranks that can share memory with this one, itself among them, in rising order.
  std::vector<int> local_ranks() const;
  /// This rank's place among the local ranks that see the same accelerators. A launcher narrows
  /// those with a variable whose name ends in _VISIBLE_DEVICES, or by denying their device files.
  int device_index() const;
  /// "rank 1 (pid 4312 on node-a)"
  std::string describe(int rank) const;
  /// How many communicators this rank's groups hold between them.
  int communicator_count() const;

  /// Fails the whole job, unless it has failed already or this rank has closed.
  void fail(const std::string& cause);
  /// The first cause, if the job has failed.
  std::optional<std::string> failure() const;

  /// Closes this rank's groups and queues, waking the threads that wait in them, and leaves the
  /// job. The rank's exit is then no failure. Never waits for a peer, and may be repeated.
  void close();

  class LOCKSTEP_HIDDEN Impl;

 private:
  friend class Coordinator;
  friend class Group;
  friend class MessageQueue;

  std::shared_ptr<Impl> impl_;
};

/// What torchrun, mpirun or srun told this process.
struct Launch {
  std::string launcher;  ///< "torchrun", "mpirun" or "srun".
  int local_rank = 0;
  /// How many processes it started on this host. Unless it has told, the most that there can be,
  /// which is the world's size. World::local_ranks() counts them.
  int local_size = 1;
  bool tells_local_size = false;
  /// The rank, size and store. A process that starts further ranks may change the rank and size.
  WorldOptions world;
};

/// Reads the launcher's variables. Throws InvalidArgument, naming one that is missing or wrong.
LOCKSTEP_API Launch read_launch_environment();

}  // namespace lockstep::comm
