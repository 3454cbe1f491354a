#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <memory>

namespace boost::asio {
class io_context;
class thread_pool;
}  // namespace boost::asio

namespace lockstep::server {

using Task = std::function<void()>;

/// The one thread that owns the server's state. Nothing that runs on it may block. This header
/// only declares Asio's classes, since their definitions take seconds to compile in each file.
class EventLoop {
 public:
  EventLoop();
  ~EventLoop();

  /// From any thread.
  void post(Task task);
  /// Calls `tick` once a period, until it returns false.
  void run(std::chrono::milliseconds period, const std::function<bool()>& tick);

  boost::asio::io_context& context() { return *context_; }

 private:
  std::unique_ptr<boost::asio::io_context> context_;
};

/// Runs work off the event loop.
class Executor {
 public:
  using Done = std::function<void(const std::exception_ptr&)>;

  virtual ~Executor() = default;

  /// Runs `work` on a worker, in order, and then `done` on the loop with what it threw, if
  /// anything. Both are destroyed on the loop.
  virtual void run(Task work, Done done) = 0;
};

/// Threads for what would hold up the event loop. Its methods are for the loop's thread.
class WorkerPool final : public Executor {
 public:
  WorkerPool(EventLoop& loop, int threads);
  /// Waits for the work that it has.
  ~WorkerPool() override;

  void run(Task work, Done done) override;
  bool is_idle() const { return unfinished_ == 0; }

 private:
  EventLoop& loop_;
  std::unique_ptr<boost::asio::thread_pool> threads_;
  int unfinished_ = 0;
};

}  // namespace lockstep::server
