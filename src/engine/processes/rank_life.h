#pragma once

#include <deque>
#include <functional>

#include "engine/processes/peer_wait.h"
#include "lockstep/comm/world.h"
#include "worker/rank.h"

namespace lockstep::engine {

/// How a driver reaches the rank in its process, and through that the leaders of its replicas.
struct DriverPort {
  std::deque<Mailbox<worker::Command>> commands;  ///< One for each replica; none unless it leads.
  Mailbox<worker::Report> reports;
  worker::CallerPort caller;
  worker::TokenizerSource tokenizer;
  EngineStats first_stats;      ///< Set before on_ready, so that no reader finds the lists missing.
  bool shares_experts = false;  ///< Set before on_ready too.
  std::function<void(const EnginePlan&)> on_ready;
  PeerWait peer_wait;
};

/// The life of one rank in a connected world, until the driver closes its commands. A rank has a
/// port if its process has an Engine. Throws InvalidArgument or ModelError on all ranks if the
/// engine cannot start, and CommError if the job fails.
void run_rank(comm::World& world, const EngineOptions& options, DriverPort* port = nullptr);

}  // namespace lockstep::engine
