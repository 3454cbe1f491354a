// Tiles on Intel's AMX. Half a line is a row of one of its registers, so panels load as they are.

#if defined(__x86_64__)

#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "base/error.h"
#include "cpu/kernels/targets.h"

namespace lockstep::cpu {
namespace {

constexpr int kRegisterLines = 16;
constexpr size_t kHalfWidth = kPanelWidth / 2;
constexpr size_t kHalfLineBytes = kLineBytes / 2;
static_assert(kRegisterLines == Int8Block::kLines);

/// The registers for a tile of that many rows. A register's number of rows is configured, which is
/// slow, and a product's tiles differ by one row. So odd and even numbers each have their own.
struct Registers {
  explicit constexpr Registers(int rows) : inputs(2 + rows % 2 * 3) {}

  static constexpr int kLowWeights = 0;
  static constexpr int kHighWeights = 1;
  int inputs;
  int low_sums = inputs + 1;
  int high_sums = inputs + 2;
};

/// The operand of ldtilecfg.
struct alignas(64) Configuration {
  constexpr void set_rows(int count) {
    const Registers own(count);
    rows[own.inputs] = rows[own.low_sums] = rows[own.high_sums] = count;
  }

  uint8_t palette = 1;
  uint8_t start_row = 0;
  uint8_t reserved[14] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {kRegisterLines, kRegisterLines, 2, 2, 2, 1, 1, 1};
};

// It asks the CPU, since torch may have configured this thread's registers since our last tile.
void configure_registers(int rows) {
  Configuration current;
  asm volatile("sttilecfg %0" : "=m"(current));
  Configuration wanted;
  if (const int kept = current.rows[Registers(rows + 1).inputs]; kept > 0) wanted.set_rows(kept);
  wanted.set_rows(rows);
  if (std::memcmp(&current, &wanted, sizeof wanted) != 0)
    asm volatile("ldtilecfg %0" : : "m"(wanted));
}

// These are assembly, since the intrinsics of g++ 12 don't tell the compiler that they use memory.

template <int kRegister>
void load_register(const void* from, size_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kRegister) : "memory");
}

template <int kRegister>
void store_register(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(stride), "i"(kRegister) : "memory");
}

template <Registers kOwn>
void clear_sums() {
  asm volatile("tilezero %%tmm%c0; tilezero %%tmm%c1" : : "i"(kOwn.low_sums), "i"(kOwn.high_sums));
}

template <Registers kOwn>
void store_sums(void* low, void* high, size_t stride) {
  store_register<kOwn.low_sums>(low, stride);
  store_register<kOwn.high_sums>(high, stride);
}

template <Dtype kDtype, int kSums, int kInputs, int kWeights>
void add_half_product(const std::byte* weights) {
  load_register<kWeights>(weights, kLineBytes);
  if constexpr (kDtype == Dtype::kI8) {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kSums), "i"(kInputs), "i"(kWeights));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kSums), "i"(kInputs), "i"(kWeights));
  }
}

// Multiplies the first 16 lines of `rest`, and takes them off it.
template <Dtype kDtype, Registers kOwn>
[[gnu::always_inline]] inline void add_next_lines(Tile& rest) {
  load_register<kOwn.inputs>(rest.in, rest.in_stride);
  add_half_product<kDtype, kOwn.low_sums, kOwn.inputs, Registers::kLowWeights>(rest.panel);
  add_half_product<kDtype, kOwn.high_sums, kOwn.inputs, Registers::kHighWeights>(rest.panel +
                                                                                 kHalfLineBytes);
  const size_t ahead = kRegisterLines * rest.prefetch_step;
  for (size_t offset = 0; offset < ahead; offset += kHalfLineBytes)
    __builtin_prefetch(rest.prefetch + offset, 0, 2);

  rest.in += kDtype == Dtype::kI8 ? sizeof(Int8Block) : kRegisterLines * kLaneBytes;
  rest.panel += kRegisterLines * kLineBytes;
  rest.lines -= kRegisterLines;
  rest.prefetch += ahead;
}

// Fewer than 16 last lines are left to the vector unit, so nothing is padded or read past its end.
template <int kRows>
void multiply_bfloat16_on_amx(const Tile& tile) {
  static constexpr Registers kOwn(kRows);
  static const TileKernels vector_tiles = bfloat16_dot_tiles();
  Tile rest = tile;
  if (tile.lines >= kRegisterLines) {
    configure_registers(kRows);
    const size_t stride = tile.out_stride * sizeof(float);
    if (tile.accumulate) {
      load_register<kOwn.low_sums>(tile.out, stride);
      load_register<kOwn.high_sums>(tile.out + kHalfWidth, stride);
    } else {
      clear_sums<kOwn>();
    }
    while (rest.lines >= kRegisterLines) add_next_lines<Dtype::kBF16, kOwn>(rest);
    store_sums<kOwn>(tile.out, tile.out + kHalfWidth, stride);
    rest.accumulate = true;
  }
  if (rest.lines > 0) vector_tiles(kRows, rest);
}

// Each block has a scale of its own, so its integer sums go to the vector unit.
template <int kRows>
[[gnu::target("avx512f")]] void multiply_int8_on_amx(const Tile& tile) {
  static constexpr Registers kOwn(kRows);
  configure_registers(kRows);
  __m512 totals[kRows * 2];
#pragma GCC unroll 24
  for (__m512& total : totals) total = _mm512_setzero_ps();

  Tile rest = tile;
  while (rest.lines > 0) {
    const std::byte* const blocks = rest.in;
    __m512i sums[kRows * 2];
    clear_sums<kOwn>();
    add_next_lines<Dtype::kI8, kOwn>(rest);
    store_sums<kOwn>(sums, sums + 1, kLineBytes);
#pragma GCC unroll 24
    for (int i = 0; i < kRows * 2; ++i) {
      const auto* block = reinterpret_cast<const Int8Block*>(blocks + i / 2 * rest.in_stride);
      const __m512i sum = _mm512_add_epi32(sums[i], _mm512_set1_epi32(block->correction));
      totals[i] = _mm512_fmadd_ps(_mm512_maskz_cvtepi32_ps(0xFFFF, sum),
                                  _mm512_set1_ps(block->scale), totals[i]);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kRows * 2; ++i) {
    const __m512 scales = _mm512_load_ps(rest.panel + i % 2 * kHalfLineBytes);
    _mm512_storeu_ps(tile.out + i / 2 * tile.out_stride + i % 2 * kHalfWidth,
                     _mm512_mul_ps(totals[i], scales));
  }
}

template <int... kIndices>
DotTiles make_amx_tiles(std::integer_sequence<int, kIndices...> /*rows*/) {
  return {.bfloat16 = {sizeof...(kIndices), {multiply_bfloat16_on_amx<kIndices + 1>...}},
          .int8 = {sizeof...(kIndices), {multiply_int8_on_amx<kIndices + 1>...}}};
}

// It holds for all threads of the process. Every CPU that has the registers has both products.
void ask_for_registers() {
  constexpr long kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  constexpr long kTileData = 18;
  if (::syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) return;
  if (errno == ENOSPC) {
    fail<InvalidArgument>(
        "the kernel set amx cannot be used, since a thread of this process has a signal stack "
        "(sigaltstack) that is too small for its registers; enlarge it, or unset LOCKSTEP_CPU_ISA");
  }
  fail_errno<InvalidArgument>("the kernel set amx needs a CPU with AMX, and Linux 5.16 or later");
}

}  // namespace

DotTiles amx_tiles() {
  ask_for_registers();
  return make_amx_tiles(std::make_integer_sequence<int, kMaxTileRows>());
}

}  // namespace lockstep::cpu

#endif
