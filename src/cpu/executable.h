#pragma once

#include <memory>

#include "cpu/kernels/kernel_set.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/thread_team.h"
#include "lockstep/plugin/platform.h"

namespace lockstep::cpu {

/// Resolves kernels, addresses and the stages' lists of work, once. The kernels and the team must
/// outlive the result, whose launches are complete when they return.
std::unique_ptr<Executable> compile(const Program& program, const CompileOptions& options,
                                    const KernelSet& kernels, const Memory& memory,
                                    ThreadTeam& team);

}  // namespace lockstep::cpu
