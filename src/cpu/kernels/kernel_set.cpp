#include "cpu/kernels/kernel_set.h"

#include <sys/auxv.h>

#include <algorithm>

#include "base/env.h"
#include "base/error.h"
#include "cpu/kernels/targets.h"

namespace lockstep::cpu {
namespace {

std::vector<KernelSet> default_kernel_sets() {
  std::vector<KernelSet> sets;
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("ssse3")) fail("this CPU lacks SSSE3, which every kernel set needs");
  sets.push_back(portable_kernels());
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi2");
  if (has_avx2) sets.push_back(avx2_kernels());
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  const bool has_vnni = __builtin_cpu_supports("avx512vnni");
  if (has_avx512) sets.push_back(avx512f_kernels(has_vnni));
  if (has_avx512 && has_vnni && __builtin_cpu_supports("avx512bf16")) {
    sets.push_back(avx512_kernels());
  }
#else
  sets.push_back(portable_kernels());
#endif
  return sets;
}

KernelSet amx_or_refusal() {
#if defined(__x86_64__)
  if (default_kernel_sets().back().name == "avx512") return amx_kernels();
#endif
  fail<InvalidArgument>("the kernel set amx needs a CPU with AMX and AVX512-BF16");
}

KernelSet neon_bf16_or_refusal() {
#if defined(__aarch64__)
  const auto features = ::getauxval(AT_HWCAP2);
  if ((features & HWCAP2_BF16) != 0 && (features & HWCAP2_I8MM) != 0) return neon_bf16_kernels();
#endif
  fail<InvalidArgument>("the kernel set neon_bf16 needs an Arm CPU with BF16 and I8MM");
}

}  // namespace

std::vector<KernelSet> available_kernel_sets() {
  const std::string cap = env("LOCKSTEP_CPU_ISA").value_or("avx512");
  // Only emulators have run these two, so they must be asked for. Each then stands alone, so that
  // the ranks cannot agree on another.
  if (cap == "amx") return {amx_or_refusal()};
  if (cap == "neon_bf16") return {neon_bf16_or_refusal()};
  if (cap != "portable" && cap != "avx2" && cap != "avx512f" && cap != "avx512") {
    fail<InvalidArgument>(
        "LOCKSTEP_CPU_ISA is \"{}\"; use portable, avx2, avx512f, avx512, amx or neon_bf16", cap);
  }
  std::vector<KernelSet> sets = default_kernel_sets();
  const auto last = std::ranges::find(sets, cap, &KernelSet::name);
  if (last != sets.end()) sets.erase(last + 1, sets.end());
  return sets;
}

}  // namespace lockstep::cpu
