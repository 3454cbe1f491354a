#pragma once

#include "cli/common/command.h"

namespace lockstep::cli {

/// Times all-reduce and all-gather between processes.
void add_bench_comm(Command bench);
/// Times an engine on the workloads of workloads.h.
void add_bench_engine(Command bench);

}  // namespace lockstep::cli
