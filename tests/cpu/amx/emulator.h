#pragma once

#include <cstdint>

/// An emulator of AMX, which is our own reading of Intel's manual. It runs the instructions that
/// the CPU refuses, in a handler of SIGILL, so it tests the binary that users get. Link it, or name
/// it in LD_PRELOAD. On a CPU with AMX it has nothing to do.
namespace lockstep::amx_emulator {

/// Lets the process use the registers, as Linux does when it is asked.
void permit();

/// How many times it has run ldtilecfg on this thread.
int64_t configurations();

}  // namespace lockstep::amx_emulator
