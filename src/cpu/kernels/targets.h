#pragma once

#include "cpu/kernels/kernel_set.h"

/// Each may be called only on a CPU that has its instructions.
namespace lockstep::cpu {

struct DotTiles {
  TileKernels bfloat16;
  TileKernels int8;
};

KernelSet portable_kernels();

#if defined(__x86_64__)
KernelSet avx2_kernels();
/// For AVX-512 without BF16. VNNI changes its speed, and not its bits.
KernelSet avx512f_kernels(bool has_vnni);
KernelSet avx512_kernels();
TileKernels bfloat16_dot_tiles();
ChainKernels bfloat16_dot_chains();
TileKernels int8_dot_tiles();
/// These need what avx512 needs. They ask Linux for AMX, and throw if it refuses. AMX rounds a sum
/// after each 16 lines, so a depth that is cut anywhere else gives other bits.
KernelSet amx_kernels();
DotTiles amx_tiles();
#elif defined(__aarch64__)
KernelSet neon_bf16_kernels();
DotTiles neon_dot_tiles();
#endif

}  // namespace lockstep::cpu
