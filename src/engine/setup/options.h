#pragma once

#include "lockstep/options.h"
#include "weights/hub/hub.h"

namespace lockstep::engine {

/// Checks what a process needs to meet the others. Throws InvalidArgument.
void validate_layout(const EngineOptions& options);

/// Checks all the options, and returns them with `model` as an absolute folder and with the
/// platform chosen. Of a hub model it fetches what the load format needs, but no more than `most`.
EngineOptions resolve_options(EngineOptions options,
                              weights::ModelFiles most = weights::ModelFiles::kAll);

}  // namespace lockstep::engine
