// Highway compiles this file, and with it the *-inl.h files, once per instruction set.

#include "cpu/kernels/targets.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "cpu/layout/panel.h"

#if defined(__x86_64__)
#define HWY_DISABLED_TARGETS (HWY_SSE4 | HWY_AVX3_DL)
#else
// The kernels keep vectors in arrays, which SVE's cannot be.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#define HWY_COMPILE_ONLY_STATIC
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/targets.cpp"

// clang-format off: each needs those before it.
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
#include "cpu/kernels/vector-inl.h"
#include "cpu/kernels/rows-inl.h"
#include "cpu/kernels/softmax-inl.h"
#include "cpu/kernels/delta-inl.h"
#include "cpu/kernels/tiles-inl.h"
#include "cpu/kernels/int8-inl.h"
#include "cpu/kernels/decode-inl.h"
// clang-format on

namespace lockstep::cpu::HWY_NAMESPACE {

KernelSet make_kernel_set(std::string_view name, const TileKernels& bfloat16_tiles,
                          const TileKernels& int8_tiles) {
  return {.name = name,
          .float32_tiles = make_tiles<Float32Lines>(),
          .bfloat16_tiles = bfloat16_tiles,
          .int8_tiles = int8_tiles,
          .decode_fp8 = decode_fp8,
          .decode_mxfp4 = decode_mxfp4,
          .store = store_as,
          .store_tile = store_tile,
          .add_to_tile = add_to_tile,
          .quantize = quantize,
          .add = add,
          .add_scaled = add_scaled,
          .add_products = add_products,
          .scale = scale,
          .center = center,
          .rms_norm = rms_norm,
          .sigmoid = sigmoid,
          .gelu = gelu,
          .gated_silu = gated_silu,
          .gated_gelu = gated_gelu,
          .gated_clamped = gated_clamped,
          .sigmoid_gate = sigmoid_gate,
          .soft_cap = soft_cap,
          .delta_step = delta_step,
          .rotate = rotate,
          .max = max,
          .sum = sum,
          .exp_sum = exp_sum,
          .weigh_scores = weigh_scores,
          .tally = tally,
          .keep_side = keep_side,
          .find_at_least = find_at_least,
          .replace_below = replace_below};
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

KernelSet portable_kernels() {
  using namespace HWY_NAMESPACE;
  return make_kernel_set("portable", make_tiles<Bfloat16Lines>(), make_int8_tiles());
}

#if defined(__x86_64__)
KernelSet avx2_kernels() {
  using namespace N_AVX2;
  return make_kernel_set("avx2", make_tiles<Bfloat16Lines>(), make_int8_tiles());
}

KernelSet avx512f_kernels(bool has_vnni) {
  using namespace N_AVX3;
  const TileKernels int8_tiles = has_vnni ? int8_dot_tiles() : make_int8_tiles();
  return make_kernel_set("avx512f", make_tiles<Bfloat16Lines>(), int8_tiles);
}

KernelSet avx512_kernels() {
  KernelSet set = N_AVX3::make_kernel_set("avx512", bfloat16_dot_tiles(), int8_dot_tiles());
  set.bfloat16_chains = bfloat16_dot_chains();
  return set;
}

KernelSet amx_kernels() {
  const DotTiles tiles = amx_tiles();
  return N_AVX3::make_kernel_set("amx", tiles.bfloat16, tiles.int8);
}
#elif defined(__aarch64__)
KernelSet neon_bf16_kernels() {
  const DotTiles tiles = neon_dot_tiles();
  return HWY_NAMESPACE::make_kernel_set("neon_bf16", tiles.bfloat16, tiles.int8);
}
#endif

}  // namespace lockstep::cpu
#endif
