#pragma once

#include <string>

#include "lockstep/export.h"
#include "lockstep/plugin/backend.h"

namespace lockstep {

/// A platform's hook, for comm::GroupOptions::create_backend. It holds an instance of the platform,
/// so keep a copy for as long as its groups exist. Throws InvalidArgument for an unknown name.
LOCKSTEP_API BackendFactory platform_backends(const std::string& platform, int local_rank = 0,
                                              int local_size = 1);

}  // namespace lockstep
