#pragma once

#include "cpu/kernels/kernel_set.h"

/// Each may be called only on a CPU that has its instructions.
namespace lockstep::cpu {

KernelSet portable_kernels();

#if defined(__x86_64__)
KernelSet avx2_kernels();
/// For AVX-512 without BF16. VNNI changes its speed, and not its bits.
KernelSet avx512f_kernels(bool has_vnni);
KernelSet avx512_kernels();
TileKernels bfloat16_dot_tiles();
TileKernels int8_dot_tiles();
#endif

}  // namespace lockstep::cpu
