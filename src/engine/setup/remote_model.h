#pragma once

#include "lockstep/options.h"

namespace lockstep::engine {

/// For a rank that was given resolved options on another host, which may lack their folders. What
/// came from the hub is fetched into this host's cache, at the same commit. Throws ModelError.
void find_folders_on_this_host(EngineOptions& resolved);

}  // namespace lockstep::engine
