#pragma once

// The device primitives that kernels may use. Under nvcc each is one instruction. Under a host
// compiler they come from the tests' emulator, and the same kernel gives the same bits.
//
// That holds if a kernel keeps to these rules:
// - It is built with -fmad=false or -ffp-contract=off, and writes fmaf() where that is meant.
// - It uses only what IEEE 754 defines (+ - * / sqrtf fmaf ceilf, conversions that are in range)
//   and what is here: no libm, no fast intrinsics, and maximum() in place of fmaxf().
// - It never lets a NaN's payload reach an output. The two sides make different ones.
// - All 32 lanes take part in each warp operation, and no block waits for another.

#include <cmath>

#include "runtime/driver.h"

namespace lockstep::gpu {

/// Sixteen bytes, which one instruction moves.
template <typename T>
struct alignas(16) Vector {
  T at[16 / sizeof(T)];
};

struct alignas(8) FloatPair {
  float first;
  float second;
};

}  // namespace lockstep::gpu

#ifndef __CUDACC__
#include "cuda/emulator/warp.h"
#else

#define LOCKSTEP_DEVICE __device__ __forceinline__
#define LOCKSTEP_UNROLL _Pragma("unroll")
#define LOCKSTEP_UNROLL_8 _Pragma("unroll 8")
#define LOCKSTEP_NO_UNROLL _Pragma("unroll 1")

namespace lockstep::gpu {

inline constexpr uint32_t kAllLanes = 0xffffffff;

LOCKSTEP_DEVICE int thread_index() { return threadIdx.x; }
LOCKSTEP_DEVICE int block_index() { return blockIdx.x; }
LOCKSTEP_DEVICE int thread_count() { return blockDim.x; }
LOCKSTEP_DEVICE int block_count() { return gridDim.x; }

/// The block's shared memory, which starts with any contents.
template <typename T>
LOCKSTEP_DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  return *reinterpret_cast<T*>(shared_bytes);
}

LOCKSTEP_DEVICE void sync_block() { __syncthreads(); }
LOCKSTEP_DEVICE void sync_warp() { __syncwarp(); }

/// The `value` of the lane whose number differs by `mask`.
template <typename T>
LOCKSTEP_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}

/// Bit i is lane i's vote.
LOCKSTEP_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }

LOCKSTEP_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Loads four 8 x 8 matrices of 16-bit elements from shared memory. Lane 8 m + r names row r of
/// matrix m. Lane 4 r + c gets elements 2 c and 2 c + 1 of row r of each.
LOCKSTEP_DEVICE void load_matrices(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

/// Likewise, but lane 4 r + c gets element r of rows 2 c and 2 c + 1.
LOCKSTEP_DEVICE void load_matrices_transposed(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

/// sums[16][8] += a[16][16] b[8][16]^T, for BF16 pairs. With k = 2 c, lane 4 r + c holds
///   sums: [r][k], [r][k + 1], [r + 8][k], [r + 8][k + 1]
///   a:    the pairs at [r][k], [r + 8][k], [r][k + 8], [r + 8][k + 8]
///   b:    the pairs at [r][k], [r][k + 8]
LOCKSTEP_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/// Starts to fill 16 aligned bytes of shared memory: `bytes` of them are read, and the rest zero.
LOCKSTEP_DEVICE void copy_async(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(bytes)
               : "memory");
}

/// Makes a group, which may be empty, of the copies that this thread has started since the last.
LOCKSTEP_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but this thread's newest groups. Other threads see the bytes after a barrier.
template <int kPendingGroups>
LOCKSTEP_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

/// These return the old value. There are none for floats, whose sums would depend on the order.
LOCKSTEP_DEVICE uint32_t atomic_add(uint32_t* sum, uint32_t x) { return atomicAdd(sum, x); }
LOCKSTEP_DEVICE uint32_t atomic_min(uint32_t* least, uint32_t x) { return atomicMin(least, x); }
LOCKSTEP_DEVICE uint64_t atomic_add(uint64_t* sum, uint64_t x) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(sum), static_cast<unsigned long long>(x));
}

/// Asks for a line in the L2 cache, which changes no result.
LOCKSTEP_DEVICE void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

/// From sm_90 on, a graph starts a kernel while earlier ones still run. Until this returns, it may
/// read only what no kernel writes, such as weights and the batch, and write only shared memory.
LOCKSTEP_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The next kernel may start once a thread of each block has called this.
LOCKSTEP_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

LOCKSTEP_DEVICE uint32_t bits_of(float x) { return __float_as_uint(x); }
LOCKSTEP_DEVICE float float_of(uint32_t bits) { return __uint_as_float(bits); }

/// NaN if either is. +0 is above -0.
LOCKSTEP_DEVICE float maximum(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

/// 2^x and 1 / x within 2 units of the last place, in one instruction. They are the exception: each
/// architecture has its own last bits, and so has the emulator.
LOCKSTEP_DEVICE float rough_two_to_the(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

LOCKSTEP_DEVICE float rough_inverse(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Two floats as BF16, rounded to nearest even. Any NaN becomes 0x7fff.
LOCKSTEP_DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <typename Kernel, typename Argument>
__global__ __launch_bounds__(Kernel::kThreads, Kernel::kResidentBlocks) void kernel_entry(
    const __grid_constant__ Argument argument) {
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
  if (Kernel::kNeedsHopper) return __trap();
#endif
  Kernel::warm_up(argument);
  if (!Kernel::kAwaitsItself) {
    await_previous_kernel();
    admit_next_kernel();
  }
  Kernel::run(argument);
}

}  // namespace lockstep::gpu
#endif
