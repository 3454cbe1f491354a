#pragma once

#include <deque>
#include <functional>

#include "lockstep/comm/world.h"
#include "worker/rank.h"

namespace lockstep::engine {

/// How the driver, which shares a process with rank 0, reaches the leaders of all replicas.
struct DriverPort {
  std::deque<Mailbox<worker::Command>> commands;  ///< One for each replica.
  Mailbox<worker::Report> reports;
  worker::TokenizerSource tokenizer;
  std::function<void(const EnginePlan&)> on_ready;
};

/// The life of one rank in a connected world, until the driver closes its commands. Rank 0 has the
/// port. Throws InvalidArgument or ModelError on all ranks if the engine cannot start, and
/// CommError if the job fails.
void run_rank(comm::World& world, const EngineOptions& options, DriverPort* port = nullptr);

}  // namespace lockstep::engine
