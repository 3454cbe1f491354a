#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>

#include "base/os/fd.h"
#include "server/http/exchange.h"
#include "server/http/tls.h"

namespace lockstep::server {

struct ConnectionOptions {
  MemoryBudget& budget;
  /// For a handshake, a request's head, each piece of its body, and taking some of the reply.
  std::chrono::duration<double> timeout;
  /// Gets each request once its head has come, or with an error if that is broken or too slow.
  std::function<void(const ExchangePtr&, const std::exception_ptr&)> on_request;
  std::shared_ptr<TlsContext> tls;  ///< Null for plain HTTP.
};

/// An HTTP/1.1 connection. It serves its requests one after the other.
class Connection {
 public:
  /// `options` must outlive it.
  static std::shared_ptr<Connection> start(EventLoop& loop, Fd socket,
                                           const ConnectionOptions& options);
  virtual ~Connection() = default;

  virtual void check_deadlines() = 0;
  /// Since when it has had no request to serve, if it has none.
  virtual std::optional<Clock::time_point> idle_since() const = 0;
  /// Whether its client is so slow to send or to read that it must make way if others lack room.
  virtual bool is_stalled() const = 0;
  /// The next reply is its last.
  virtual void stop_keeping_alive() = 0;
  virtual void close() = 0;
  virtual bool is_closed() const = 0;
};

}  // namespace lockstep::server
