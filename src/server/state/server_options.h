#pragma once

#include <string>

#include "lockstep/request.h"
#include "protocol/requests/limits.h"
#include "server/http/access.h"
#include "server/http/tls.h"

namespace lockstep::server {

/// See docs/reference/server.md.
struct ServerOptions {
  /// From SIGTERM to the end of the process, whatever is stuck.
  double longest_drain() const;

  std::string host = "127.0.0.1";
  int port = 8000;
  AccessRules access;
  TlsOptions tls;
  bool logs_requests = true;
  std::string model_name;
  EngineOptions engine;  ///< What the engine was started with.
  /// For /generate. SGLang's clients expect this one.
  LogprobsMode sglang_logprobs_mode = LogprobsMode::kTemperature;
  protocol::Limits limits;
  double client_timeout = 30;
  double trainer_timeout = 600;
  double drain_timeout = 60;
};

}  // namespace lockstep::server
