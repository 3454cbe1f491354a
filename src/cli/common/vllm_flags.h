#pragma once

#include "cli/common/command.h"
#include "lockstep/options.h"

namespace lockstep::cli {

/// The flags of vLLM's engine that ours lacks, which --help does not list. Add ours first.
void add_vllm_flags(Command command, EngineOptions& options);

}  // namespace lockstep::cli
