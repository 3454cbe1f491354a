#pragma once

#include <memory>
#include <vector>

#include "base/os/fd.h"
#include "server/http/connection.h"

namespace lockstep::server {

/// Accepts connections, and keeps them until they close.
class Listener {
 public:
  Listener(EventLoop& loop, Fd socket, ConnectionOptions options);
  ~Listener();

  /// Several times a second.
  void tick();
  /// Takes no more connections. Those that it has end with their next reply, or once they idle.
  void drain();
  void close_all();
  bool has_connections() const { return !connections_.empty(); }

 private:
  struct Watch;

  void wait_for_clients();
  /// Returns false if it has to stop for want of room.
  bool accept_waiting();
  bool make_room();

  EventLoop& loop_;
  const ConnectionOptions options_;
  Fd socket_;
  std::unique_ptr<Watch> watch_;
  const size_t max_connections_;
  std::vector<std::shared_ptr<Connection>> connections_;
  bool is_waiting_ = false;
};

}  // namespace lockstep::server
