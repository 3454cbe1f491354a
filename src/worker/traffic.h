#pragma once

#include "lockstep/info.h"
#include "lockstep/plugin/program.h"

namespace lockstep::worker {

/// Adds one rank's part of what crosses links for a row of its program. The parts of a group's
/// ranks add up to the whole.
void add_traffic(const Program& program, Dtype compute, Traffic& traffic);

}  // namespace lockstep::worker
