#pragma once

#include "lockstep/comm/group.h"
#include "lockstep/export.h"
#include "lockstep/plugin/platform.h"

namespace lockstep {

/// The options for a group on a platform's preferred backend, with its hook for the others. They
/// hold an instance of the platform, so keep a copy for as long as its groups exist. Throws
/// InvalidArgument for an unknown name or a missing device.
LOCKSTEP_API comm::GroupOptions platform_backends(const PlatformOptions& platform);

}  // namespace lockstep
