#pragma once

#include <functional>
#include <string>

#include "base/fd.h"
#include "lockstep/engine.h"
#include "server/protocol/access.h"
#include "server/protocol/limits.h"

namespace lockstep::server {

/// See docs/server.md.
struct ServerOptions {
  /// From SIGTERM to the end of the process, whatever is stuck.
  double longest_drain() const;

  std::string host = "127.0.0.1";
  int port = 8000;
  AccessRules access;
  std::string model_name;
  /// For /generate. SGLang's clients expect this one.
  LogprobsMode sglang_logprobs_mode = LogprobsMode::kTemperature;
  Limits limits;
  double client_timeout = 30;
  double drain_timeout = 60;
};

/// What the server needs of the process that it runs in.
struct Supervisor {
  std::function<bool()> should_drain;
  /// Ends the process with this cause after that long. A thread that is stuck cannot be ended.
  std::function<void(double seconds, std::string cause)> fail_after;
};

/// Checks the options and takes the port, so that neither fails after a model has loaded. Throws
/// InvalidArgument.
Fd listen(const ServerOptions& options);

/// Serves until `should_drain` holds and all replies are out. If the engine fails, this tells the
/// clients and then throws EngineError.
void serve(Engine& engine, Fd socket, const ServerOptions& options, const Supervisor& supervisor);

}  // namespace lockstep::server
