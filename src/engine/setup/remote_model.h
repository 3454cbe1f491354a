#pragma once

#include <string>

#include "lockstep/options.h"

namespace lockstep::engine {

/// How a rank that was given resolved options finds their model, on a host that may lack the
/// folder.
struct RemoteModel {
  static RemoteModel of(const EngineOptions& resolved);

  /// A model from the hub is fetched into this host's cache, at the same commit. Throws ModelError.
  void find(EngineOptions& resolved) const;

  std::string repo;  ///< Empty unless the folder is in a hub cache.
  std::string commit;
};

}  // namespace lockstep::engine
