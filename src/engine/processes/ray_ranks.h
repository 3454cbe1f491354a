#pragma once

#include <future>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/json/json.h"
#include "base/os/python_process.h"
#include "base/os/socket.h"
#include "engine/processes/worker_process.h"
#include "lockstep/comm/world.h"
#include "lockstep/options.h"

namespace lockstep::engine {

/// A job's places in a Ray cluster, and the workers in all of them but rank 0's, which is for this
/// process. It talks to Ray through python/lockstep/_ray/launcher.py, which describes the messages.
class RayRanks {
 public:
  /// Returns once each rank has a place. Throws InvalidArgument if there is no cluster or no room.
  explicit RayRanks(const EngineOptions& options);
  RayRanks(const RayRanks&) = delete;
  RayRanks& operator=(const RayRanks&) = delete;
  /// Ends the workers, and waits a few seconds at most until their places are free again.
  ~RayRanks();

  /// The address at which the other nodes reach this one.
  std::string host() const;
  /// The options, with the device and the threads of the rank's place.
  EngineOptions options_of(int rank, EngineOptions options) const;

  /// Takes the assignments of the ranks from 1 on. `on_death` is called from another thread.
  void start(const std::vector<std::string>& assignments, WorkerProcess::DeathCallback on_death);

  /// Adds to the cause of a failure what Ray knows of it. That takes a second at most.
  std::string explain(const std::string& cause, const comm::World& world) const;

 private:
  void start_launcher();
  void send(const Json& message) const;
  /// Nothing, if the launcher has gone or the limit is reached.
  std::optional<Json> receive(const net::Limit& limit = {});
  void watch(const WorkerProcess::DeathCallback& on_death);

  Fd socket_;
  std::string received_;
  std::optional<PythonProcess> launcher_;
  Json places_;
  net::Event stop_watching_;
  std::promise<std::optional<std::string>> end_;
  /// Set when all workers have ended, or to the cause when the first has died.
  std::shared_future<std::optional<std::string>> death_ = end_.get_future();
  std::jthread watcher_;
};

}  // namespace lockstep::engine
