#pragma once

#include <sys/types.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

namespace lockstep::engine {

/// The exit status of a worker whose job has failed, and whose peers know the cause.
inline constexpr int kWorkerGaveUp = 3;

/// A lockstep-worker that this process has started. Destroying it kills the worker if it still
/// runs.
class WorkerProcess {
 public:
  using Deadline = std::chrono::steady_clock::time_point;
  using DeathCallback = std::function<void(const std::string& cause)>;

  /// `assignment` is its standard input. `on_death` is called from another thread if it crashes or
  /// is killed, even before it has connected.
  WorkerProcess(int rank, std::string_view assignment, DeathCallback on_death);
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;
  ~WorkerProcess();

  /// Waits for its end, at most until the deadline. Returns the cause if it crashed or was killed.
  std::optional<std::string> wait_until(Deadline deadline);

 private:
  void watch(const DeathCallback& on_death);

  int rank_;
  pid_t pid_;
  std::mutex mutex_;
  std::condition_variable ended_;
  bool has_ended_ = false;
  std::optional<std::string> cause_of_death_;
  std::jthread watcher_;
};

}  // namespace lockstep::engine
