// Tiles on the dot products of AVX512-BF16 and VNNI, which Highway 1.0 doesn't emit.

#include <immintrin.h>

#include <cstring>
#include <utility>

#include "cpu/kernels/targets.h"
#include "cpu/layout/panel.h"

#define LOCKSTEP_VECTOR_BODY __attribute__((target("avx512f"), always_inline))

namespace lockstep::cpu {
namespace {

constexpr size_t kVectorFloats = 16;

// The dot products are assembly, since for an intrinsic g++ 12 copies sums between registers.

// Calls use(i, address of the tile's vector i). One walking pointer keeps the compiler from working
// out all the addresses first and spilling them.
template <int kRows, typename Use>
[[gnu::target("avx512f"), gnu::always_inline]] inline void for_each_output(float* out,
                                                                           size_t stride,
                                                                           const Use& use) {
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row, out += stride) {
    asm("" : "+r"(out));
    use(2 * row, out);
    use(2 * row + 1, out + kVectorFloats);
  }
}

[[gnu::target("avx512f"), gnu::always_inline]] inline __m512i broadcast_lane(const void* lane) {
  int32_t bits = 0;
  std::memcpy(&bits, lane, sizeof bits);
  return _mm512_set1_epi32(bits);
}

enum Level : uint8_t { kL2 = 2, kL1 = 3 };

// Unless it is inlined, g++ finds that it has no effect and drops the call.
template <Level kLevel = kL2>
[[gnu::always_inline]] inline void prefetch_line(const std::byte* line) {
  __builtin_prefetch(line, 0, kLevel);
  __builtin_prefetch(line + kLineBytes / 2, 0, kLevel);
}

#define LOCKSTEP_BF16_TARGET gnu::target("avx512f,avx512bw,avx512bf16")

// 12 rows take 24 of the 32 registers, and load 14 times for 24 dot products.
template <int kRows>
struct Bfloat16Sums {
  [[LOCKSTEP_BF16_TARGET, gnu::always_inline]] void clear() {
#pragma GCC unroll 24
    for (__m512& sum : sums) sum = _mm512_setzero_ps();
  }

  [[LOCKSTEP_BF16_TARGET, gnu::always_inline]] void load(float* first, size_t stride) {
    for_each_output<kRows>(first, stride, [&](int i, const float* out) LOCKSTEP_VECTOR_BODY {
      sums[i] = _mm512_loadu_ps(out);
    });
  }

  [[LOCKSTEP_BF16_TARGET, gnu::always_inline]] void store(float* first, size_t stride) const {
    for_each_output<kRows>(first, stride, [&](int i, float* out) LOCKSTEP_VECTOR_BODY {
      _mm512_storeu_ps(out, sums[i]);
    });
  }

  template <Level kLevel>
  [[LOCKSTEP_BF16_TARGET, gnu::always_inline]] void add(const Tile& tile) {
    // A pointer for each row would not fit the registers, so each serves three.
    const size_t in_stride = tile.in_stride;
    constexpr int kPointers = (kRows + 2) / 3;
    const std::byte* ins[kPointers];
#pragma GCC unroll 4
    for (int i = 0; i < kPointers; ++i) ins[i] = tile.in + in_stride * 3 * i;
    const std::byte* prefetch = tile.prefetch;
    const size_t prefetch_step = tile.prefetch_step;
    const std::byte* const end = tile.panel + tile.lines * kLineBytes;
    for (const std::byte* line = tile.panel; line < end; line += kLineBytes) {
      prefetch_line<kLevel>(prefetch);
      prefetch += prefetch_step;
      const __m512i low = _mm512_load_si512(line);
      const __m512i high = _mm512_load_si512(line + kLineBytes / 2);
#pragma GCC unroll 12
      for (int row = 0; row < kRows; ++row) {
        const __m512i x = broadcast_lane(ins[row / 3] + row % 3 * in_stride);
        asm("vdpbf16ps %2, %1, %0" : "+v"(sums[2 * row]) : "v"(low), "v"(x));
        asm("vdpbf16ps %2, %1, %0" : "+v"(sums[2 * row + 1]) : "v"(high), "v"(x));
      }
#pragma GCC unroll 4
      for (int i = 0; i < kPointers; ++i) {
        const std::byte* next = ins[i] + kLaneBytes;
        asm("" : "+r"(next));
        ins[i] = next;
      }
    }
  }

  __m512 sums[kRows * 2];
};

template <int kRows>
[[LOCKSTEP_BF16_TARGET]] void multiply_bfloat16(const Tile& tile) {
  Bfloat16Sums<kRows> sums;
  tile.accumulate ? sums.load(tile.out, tile.out_stride) : sums.clear();
  sums.template add<kL2>(tile);
  sums.store(tile.out, tile.out_stride);
}

template <int kRows, Level kLevel>
[[LOCKSTEP_BF16_TARGET]] void multiply_chain(const TileChain& chain) {
  Tile tile = chain.tile;
  tile.prefetch_step = kLineBytes;
  const auto move_to = [&](size_t i) {
    tile.panel = chain.panels[i] + chain.offset;
    tile.prefetch = chain.prefetches[i] + chain.offset;
  };
  Bfloat16Sums<kRows> sums;
  if (tile.accumulate) {
    sums.load(tile.out, tile.out_stride);
    for (size_t i = 0; i < chain.count; ++i, tile.in += tile.lines * kLaneBytes) {
      move_to(i);
      sums.template add<kLevel>(tile);
    }
    return sums.store(tile.out, tile.out_stride);
  }
  for (size_t i = 0; i < chain.count; ++i) {
    move_to(i);
    sums.clear();
    sums.template add<kLevel>(tile);
    sums.store(tile.out + i * kPanelWidth, tile.out_stride);
  }
}

// A block's integer sums and the scaled sums of the earlier blocks both stay in registers. That
// leaves room for only 7 rows, and is still a seventh faster than 12 with the latter in memory.
constexpr int kInt8Rows = 7;

template <int kRows>
[[gnu::target("avx512f,avx512bw,avx512vnni")]] void multiply_int8(const Tile& tile) {
  __m512 totals[kRows * 2];
#pragma GCC unroll 14
  for (__m512& total : totals) total = _mm512_setzero_ps();

  const size_t in_stride = tile.in_stride;
  const std::byte* prefetch = tile.prefetch;
  const size_t prefetch_step = tile.prefetch_step;
  const std::byte* line = tile.panel;
  const std::byte* const end = tile.panel + tile.lines * kLineBytes;
  for (const std::byte* in = tile.in; line < end; in += sizeof(Int8Block)) {
    const auto block = [&](int row) {
      return reinterpret_cast<const Int8Block*>(in + row * in_stride);
    };
    __m512i sums[kRows * 2];
#pragma GCC unroll 14
    for (int i = 0; i < kRows * 2; ++i) sums[i] = _mm512_set1_epi32(block(i / 2)->correction);
#pragma GCC unroll 16
    for (size_t k = 0; k < Int8Block::kSize; k += kLaneBytes, line += kLineBytes) {
      prefetch_line(prefetch);
      prefetch += prefetch_step;
      const __m512i low = _mm512_load_si512(line);
      const __m512i high = _mm512_load_si512(line + kLineBytes / 2);
#pragma GCC unroll 7
      for (int row = 0; row < kRows; ++row) {
        const __m512i x = broadcast_lane(block(row)->values + k);
        asm("vpdpbusd %2, %1, %0" : "+v"(sums[2 * row]) : "v"(low), "v"(x));
        asm("vpdpbusd %2, %1, %0" : "+v"(sums[2 * row + 1]) : "v"(high), "v"(x));
      }
    }
#pragma GCC unroll 14
    for (int i = 0; i < kRows * 2; ++i) {
      const __m512 sum = _mm512_maskz_cvtepi32_ps(0xFFFF, sums[i]);
      totals[i] = _mm512_fmadd_ps(sum, _mm512_set1_ps(block(i / 2)->scale), totals[i]);
    }
  }
  for_each_output<kRows>(tile.out, tile.out_stride, [&](int i, float* out) LOCKSTEP_VECTOR_BODY {
    _mm512_storeu_ps(out, _mm512_mul_ps(totals[i], _mm512_load_ps(end + i % 2 * kLineBytes / 2)));
  });
}

template <int... kIndices>
TileKernels make_bfloat16_tiles(std::integer_sequence<int, kIndices...> /*rows*/) {
  return {sizeof...(kIndices), {multiply_bfloat16<kIndices + 1>...}};
}

template <Level kLevel, int... kIndices>
ChainKernels make_chains(std::integer_sequence<int, kIndices...> /*rows*/) {
  return {multiply_chain<kIndices + 1, kLevel>...};
}

template <int... kIndices>
TileKernels make_int8_tiles(std::integer_sequence<int, kIndices...> /*rows*/) {
  return {sizeof...(kIndices), {multiply_int8<kIndices + 1>...}};
}

}  // namespace

TileKernels bfloat16_dot_tiles() {
  return make_bfloat16_tiles(std::make_integer_sequence<int, kMaxTileRows>());
}

// The next panel is needed at once. But Intel's L1 cache has too few misses in flight to fetch it.
ChainKernels bfloat16_dot_chains() {
  constexpr std::make_integer_sequence<int, kMaxTileRows> kRows;
  return __builtin_cpu_is("amd") ? make_chains<kL1>(kRows) : make_chains<kL2>(kRows);
}

TileKernels int8_dot_tiles() {
  return make_int8_tiles(std::make_integer_sequence<int, kInt8Rows>());
}

}  // namespace lockstep::cpu
