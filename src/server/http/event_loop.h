#pragma once

#include <chrono>
#include <functional>
#include <memory>

namespace boost::asio {
class io_context;
}

namespace lockstep::server {

using Task = std::function<void()>;

/// The one thread that owns the server's state. Nothing that runs on it may block. It keeps Asio's
/// headers, at several seconds a file, away from the routes.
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

}  // namespace lockstep::server
