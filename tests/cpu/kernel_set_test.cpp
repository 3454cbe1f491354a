#include "cpu/kernels/kernel_set.h"

#include <gtest/gtest.h>
#include <sys/auxv.h>

#include <cstdlib>

#include "base/env.h"
#include "base/error.h"

namespace lockstep::cpu {
namespace {

// The names of the sets with that LOCKSTEP_CPU_ISA, or the refusal.
std::string choice(const char* setting) {
  const std::string before = env("LOCKSTEP_CPU_ISA").value_or("");
  ::setenv("LOCKSTEP_CPU_ISA", setting, /*overwrite=*/1);
  std::string text;
  try {
    for (const KernelSet& set : available_kernel_sets()) text += fmt::format("[{}]", set.name);
  } catch (const InvalidArgument& error) {
    text = error.what();
  }
  ::setenv("LOCKSTEP_CPU_ISA", before.c_str(), /*overwrite=*/1);
  return text;
}

bool has_arm_dot_products() {
#if defined(__aarch64__)
  return (::getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0 && (::getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
#else
  return false;
#endif
}

// A job that was begun without them can then be resumed.
TEST(KernelSets, AmxAndNeonBf16AreNeverTakenUnasked) {
  for (const char* setting : {"", "portable", "avx2", "avx512f", "avx512"}) {
    const std::string sets = choice(setting);
    EXPECT_TRUE(sets.starts_with("[portable]")) << sets;
    EXPECT_EQ(sets.find("amx"), std::string::npos) << sets;
    EXPECT_EQ(sets.find("neon_bf16"), std::string::npos) << sets;
  }
}

TEST(KernelSets, AmxAndNeonBf16AreTakenOrRefused) {
  const std::string amx = choice("amx");
  EXPECT_TRUE(amx == "[amx]" || amx.starts_with("the kernel set amx needs a CPU with AMX")) << amx;
  EXPECT_EQ(choice("neon_bf16"),
            has_arm_dot_products()
                ? "[neon_bf16]"
                : "the kernel set neon_bf16 needs an Arm CPU with BF16 and I8MM");
}

TEST(KernelSets, AnUnknownNameIsRefused) {
  EXPECT_TRUE(choice("sve").starts_with("LOCKSTEP_CPU_ISA is \"sve\"; use portable, "));
}

}  // namespace
}  // namespace lockstep::cpu
