#pragma once

#include <list>
#include <optional>

#include "engine/processes/ray_ranks.h"
#include "engine/processes/worker_process.h"
#include "lockstep/comm/world.h"
#include "lockstep/options.h"

namespace lockstep::engine {

struct DriverPort;

/// This process's part of a job: a world for the rank that it hosts, which is not yet connected,
/// and worker processes for its share of the others.
class LocalJob {
 public:
  /// `on_failure` is the world's.
  LocalJob(const EngineOptions& options, std::function<void(const std::string&)> on_failure);
  LocalJob(const LocalJob&) = delete;
  LocalJob& operator=(const LocalJob&) = delete;
  /// Leaves the world, gives the workers a moment to exit, and kills those that don't.
  ~LocalJob();

  comm::World& world() { return *world_; }

  /// Connects, and runs this process's rank to its end; see run_rank(). Throws EngineError if the
  /// job fails.
  void run_own_rank(const EngineOptions& options, DriverPort* port);

  /// The job's first failure. Only a parent learns which signal killed a worker, and often a little
  /// later than the peers see it gone, so this waits briefly for that.
  std::optional<std::string> explain_failure();

 private:
  void serve_store(comm::WorldOptions& world);
  void start_on_ray(const EngineOptions& options, const comm::WorldOptions& world);

  std::optional<comm::StoreServer> store_;
  std::optional<comm::World> world_;
  std::list<WorkerProcess> workers_;
  std::optional<RayRanks> ray_;  // It has the workers, if Ray places them.
};

/// Runs the rank that a LocalJob has assigned to a worker, and returns the exit status. It is
/// exported for lockstep-worker alone.
LOCKSTEP_API int run_worker(std::string_view assignment);

}  // namespace lockstep::engine
