#pragma once

#include <functional>
#include <string>

#include "base/os/fd.h"
#include "lockstep/engine.h"
#include "server/state/server_options.h"

namespace lockstep::server {

/// What the server needs of the process that it runs in.
struct Supervisor {
  std::function<bool()> should_drain;
  /// Ends the process with this cause after that long. A thread that is stuck cannot be ended.
  std::function<void(double seconds, std::string cause)> fail_after;
};

struct Port {
  Fd socket;
  std::shared_ptr<TlsContext> tls;
};

/// Checks the options and takes the port, so that neither fails after a model has loaded. Throws
/// InvalidArgument.
Port listen(const ServerOptions& options);

/// Serves until `should_drain` holds and all replies are out. If the engine fails, this tells the
/// clients and then throws EngineError.
void serve(Engine& engine, Port port, const ServerOptions& options, const Supervisor& supervisor);

}  // namespace lockstep::server
