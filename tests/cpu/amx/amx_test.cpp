// What is particular to the kernel set amx. This program also has the tests of tiles_test.cpp.

#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "cpu/amx/emulator.h"
#include "cpu/kernels/targets.h"
#include "cpu/tile_operands.h"

namespace lockstep::cpu {
namespace {

// As another library would: all eight registers, with that many rows of that many bytes.
void configure_otherwise(uint8_t rows, uint8_t bytes) {
  uint8_t shapes[64] = {1};
  for (int number = 0; number < 8; ++number) {
    shapes[16 + 2 * number] = bytes;
    shapes[48 + number] = rows;
  }
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}

TEST(Amx, ATileHasItsBitsWhateverConfiguredTheThreadBefore) {
  for (const Dtype dtype : {Dtype::kBF16, Dtype::kI8}) {
    const TileOperands operands(amx_kernels(), dtype, 5, 32);
    const std::vector<float> wanted = operands.multiply({0, 5});
    std::jthread([&] { EXPECT_EQ(operands.multiply({0, 5}), wanted); }).join();
    for (const uint8_t rows : {1, 5, 15, 16}) {
      for (const uint8_t bytes : {4, 64}) {
        configure_otherwise(rows, bytes);
        EXPECT_EQ(operands.multiply({0, 5}), wanted);
      }
    }
    asm volatile("tilerelease");
    EXPECT_EQ(operands.multiply({0, 5}), wanted);
  }
}

TEST(Amx, TheTilesOfAProductShareOneConfiguration) {
  const TileOperands operands(amx_kernels(), Dtype::kBF16, 12, 16);
  for (const int rows : {11, 12}) operands.multiply({0, rows});
  const int64_t before = amx_emulator::configurations();
  if (before == 0) GTEST_SKIP() << "only the emulator counts, and this CPU has AMX";
  for (const int rows : {11, 12, 12, 11}) operands.multiply({0, rows});
  EXPECT_EQ(amx_emulator::configurations(), before);
}

TEST(Amx, Int8ProductsHaveTheBitsOfVnni) {
  const TileOperands ours(amx_kernels(), Dtype::kI8, 7, 80);
  const TileOperands theirs(avx512_kernels(), Dtype::kI8, 7, 80);
  EXPECT_EQ(ours.multiply({0, 7}), theirs.multiply({0, 7}));
}

TEST(AmxDeathTest, RegistersThatDoNotFitAreAFault) {
  const auto multiply = [] {
    configure_otherwise(12, 64);
    asm volatile("tdpbf16ps %tmm2, %tmm1, %tmm0");
  };
  EXPECT_EXIT(multiply(), testing::KilledBySignal(SIGILL), "");
}

[[noreturn]] void choose_with_a_small_signal_stack() {
  static char memory[8192];
  const stack_t stack{.ss_sp = memory, .ss_size = sizeof memory};
  if (::sigaltstack(&stack, nullptr) != 0) fail_errno("cannot set a signal stack");
  std::cerr << available_kernel_sets().back().name << ", and then ";
  try {
    amx_kernels();
  } catch (const InvalidArgument& error) {
    std::cerr << error.what();
  }
  ::_exit(0);
}

TEST(AmxDeathTest, ASmallSignalStackRulesOutAmxAlone) {
  // The child starts anew, and has then not asked for the registers.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  ::setenv("LOCKSTEP_CPU_ISA", "avx512", /*overwrite=*/1);
  EXPECT_EXIT(choose_with_a_small_signal_stack(), testing::ExitedWithCode(0),
              "avx512, and then .*sigaltstack");
  ::setenv("LOCKSTEP_CPU_ISA", "amx", /*overwrite=*/1);
}

}  // namespace
}  // namespace lockstep::cpu

int main(int argc, char** argv) {
  if (!__builtin_cpu_supports("avx512bf16")) {
    std::cout << "skipped: the kernel set amx needs AVX512-BF16 too, which is not emulated\n";
    return 77;
  }
  ::setenv("LOCKSTEP_CPU_ISA", "amx", /*overwrite=*/0);
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
