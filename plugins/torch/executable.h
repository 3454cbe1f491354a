#pragma once

#include <lockstep/plugin/platform.h>

#include "memory.h"

namespace lockstep::aten {

/// Throws InvalidArgument if a group cannot carry the device's tensors.
std::unique_ptr<Executable> make_executable(const Accelerator& accelerator, const Memory& memory,
                                            const Program& program, const CompileOptions& options);

/// Values come from torch's allocator as a launch goes along, so this is an estimate of their peak.
size_t estimate_scratch(const Program& program);

}  // namespace lockstep::aten
