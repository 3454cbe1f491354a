// Tiles on the dot products of AVX512-BF16 and VNNI, which Highway 1.0 doesn't emit.

#include <immintrin.h>

#include <cstring>
#include <utility>

#include "cpu/kernels/targets.h"
#include "cpu/panel.h"

namespace lockstep::cpu {
namespace {

constexpr size_t kVectorFloats = 16;

// 12 rows take 24 of the 32 registers, and load 14 times for 24 dot products.
template <int kRows>
[[gnu::target("avx512f,avx512bw,avx512bf16")]] void multiply_bfloat16(const Tile& tile) {
  __m512 sums[kRows][2];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * 2; ++i) {
    const float* out = tile.out + i / 2 * tile.out_stride + i % 2 * kVectorFloats;
    sums[i / 2][i % 2] = tile.accumulate ? _mm512_loadu_ps(out) : _mm512_setzero_ps();
  }

  const std::byte* in = tile.in;
  const std::byte* prefetch = tile.prefetch;
  const std::byte* const end = tile.panel + tile.lines * kLineBytes;
  for (const std::byte* line = tile.panel; line < end; line += kLineBytes) {
    __builtin_prefetch(prefetch, 0, 2);
    __builtin_prefetch(prefetch + kLineBytes / 2, 0, 2);
    const auto low = reinterpret_cast<__m512bh>(_mm512_load_si512(line));
    const auto high = reinterpret_cast<__m512bh>(_mm512_load_si512(line + kLineBytes / 2));
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      int32_t pair = 0;
      std::memcpy(&pair, in + row * tile.in_stride, sizeof pair);
      const auto x = reinterpret_cast<__m512bh>(_mm512_set1_epi32(pair));
      sums[row][0] = _mm512_dpbf16_ps(sums[row][0], low, x);
      sums[row][1] = _mm512_dpbf16_ps(sums[row][1], high, x);
    }
    in += kLaneBytes;
    prefetch += tile.prefetch_step;
  }

  float* const out = tile.out;
  const size_t out_stride = tile.out_stride;
#pragma GCC unroll 24
  for (int i = 0; i < kRows * 2; ++i) {
    _mm512_storeu_ps(out + i / 2 * out_stride + i % 2 * kVectorFloats, sums[i / 2][i % 2]);
  }
}

// The registers hold a block's integer sums, and the scaled sums of earlier blocks stay in `out`.
template <int kRows>
[[gnu::target("avx512f,avx512bw,avx512vnni")]] void multiply_int8(const Tile& tile) {
  float* const out = tile.out;
  const size_t out_stride = tile.out_stride;
  const size_t in_stride = tile.in_stride;
  const size_t prefetch_step = tile.prefetch_step;
  const auto out_at = [&](int i) { return out + i / 2 * out_stride + i % 2 * kVectorFloats; };
#pragma GCC unroll 24
  for (int i = 0; i < kRows * 2; ++i) _mm512_storeu_ps(out_at(i), _mm512_setzero_ps());

  const std::byte* line = tile.panel;
  const std::byte* prefetch = tile.prefetch;
  const std::byte* const end = tile.panel + tile.lines * kLineBytes;
  for (const std::byte* in = tile.in; line < end; in += sizeof(Int8Block)) {
    const auto block = [&](int row) {
      return reinterpret_cast<const Int8Block*>(in + row * in_stride);
    };
    __m512i sums[kRows][2];
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      sums[row][0] = sums[row][1] = _mm512_set1_epi32(block(row)->correction);
    }
#pragma GCC unroll 1
    for (size_t k = 0; k < Int8Block::kSize; k += kLaneBytes, line += kLineBytes) {
      __builtin_prefetch(prefetch, 0, 2);
      __builtin_prefetch(prefetch + kLineBytes / 2, 0, 2);
      const __m512i low = _mm512_load_si512(line);
      const __m512i high = _mm512_load_si512(line + kLineBytes / 2);
#pragma GCC unroll 12
      for (int row = 0; row < kRows; ++row) {
        int32_t four = 0;
        std::memcpy(&four, block(row)->values + k, sizeof four);
        const __m512i x = _mm512_set1_epi32(four);
        // As assembly, since g++ 12 copies the sum to another register and back for the intrinsic.
        asm("vpdpbusd %2, %1, %0" : "+v"(sums[row][0]) : "v"(low), "v"(x));
        asm("vpdpbusd %2, %1, %0" : "+v"(sums[row][1]) : "v"(high), "v"(x));
      }
      prefetch += prefetch_step;
    }
#pragma GCC unroll 24
    for (int i = 0; i < kRows * 2; ++i) {
      const __m512 sum = _mm512_maskz_cvtepi32_ps(0xFFFF, sums[i / 2][i % 2]);
      const __m512 scale = _mm512_set1_ps(block(i / 2)->scale);
      _mm512_storeu_ps(out_at(i), _mm512_fmadd_ps(sum, scale, _mm512_loadu_ps(out_at(i))));
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kRows * 2; ++i) {
    const __m512 scales = _mm512_load_ps(end + i % 2 * kLineBytes / 2);
    _mm512_storeu_ps(out_at(i), _mm512_mul_ps(_mm512_loadu_ps(out_at(i)), scales));
  }
}

template <int... kIndices>
TileKernels make_tiles(Dtype dtype, std::integer_sequence<int, kIndices...> /*rows*/) {
  if (dtype == Dtype::kI8) return {sizeof...(kIndices), {multiply_int8<kIndices + 1>...}};
  return {sizeof...(kIndices), {multiply_bfloat16<kIndices + 1>...}};
}

constexpr std::make_integer_sequence<int, kMaxTileRows> kEveryRowCount;

}  // namespace

TileKernels bfloat16_dot_tiles() { return make_tiles(Dtype::kBF16, kEveryRowCount); }
TileKernels int8_dot_tiles() { return make_tiles(Dtype::kI8, kEveryRowCount); }

}  // namespace lockstep::cpu
