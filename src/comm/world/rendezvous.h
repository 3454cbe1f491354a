#pragma once

#include <memory>
#include <string>

#include "comm/control/watcher.h"
#include "lockstep/comm/world.h"

namespace lockstep::comm {

/// What a rank keeps from meeting the others.
struct Meeting {
  /// Set if this rank serves the store.
  std::unique_ptr<StoreServer> server;
  /// The IP address at which other hosts reach this rank.
  std::string address = "127.0.0.1";
};

/// Finds the other ranks through the store and gives the watcher a link to each. Returns when all
/// ranks are linked. Throws CommError, having failed the job.
Meeting rendezvous(const WorldOptions& options, const std::shared_ptr<Watcher>& watcher);

}  // namespace lockstep::comm
