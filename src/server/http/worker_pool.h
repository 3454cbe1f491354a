#pragma once

#include <exception>
#include <functional>
#include <thread>
#include <vector>

#include "base/mailbox.h"
#include "server/http/event_loop.h"

namespace lockstep::server {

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
  struct Item {
    Task work;
    Done done;
  };

  void serve();

  EventLoop& loop_;
  Mailbox<Item> items_;
  int unfinished_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace lockstep::server
