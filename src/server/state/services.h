#pragma once

#include "lockstep/engine.h"
#include "protocol/replies/token_names.h"
#include "server/http/event_loop.h"
#include "server/http/memory_budget.h"
#include "server/state/control_turns.h"
#include "server/state/metrics.h"
#include "server/state/pause_gate.h"
#include "server/state/server_options.h"

namespace lockstep::server {

/// What all routes share.
struct Services {
  static constexpr int kWorkers = 4;

  bool is_idle() const {
    return workers.is_idle() && compilers.is_idle() && printers.is_idle() && control.is_idle();
  }

  Engine& engine;
  const ServerOptions& options;
  EventLoop& loop;
  MemoryBudget& budget;
  const protocol::TokenNames token_names{engine};
  PauseGate gate{engine};
  Metrics metrics;
  WeightUploads uploads{engine, options.client_timeout};
  VersionNames version_names{engine};
  WeightBroadcasts broadcasts{engine, version_names, options};
  /// They parse, tokenize and submit.
  WorkerPool workers{loop, kWorkers};
  /// They submit the requests that have grammars, so that no other waits while those compile.
  WorkerPool compilers{loop, kWorkers};
  /// They turn outputs into JSON, which must not wait behind new requests' images.
  WorkerPool printers{loop, kWorkers};
  /// Control calls wait for requests, so they must not take the workers. They go through `turns`.
  WorkerPool control{loop, 1};
  ControlTurns turns{control, engine, uploads, broadcasts};
};

}  // namespace lockstep::server
