// bfloat16 tiles on AVX512-BF16's dot product, which Highway 1.0 doesn't emit.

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
[[gnu::target("avx512f,avx512bw,avx512bf16")]] void multiply_tile(const Tile& tile) {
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

template <int... kIndices>
TileKernels make_tiles(std::integer_sequence<int, kIndices...> /*rows*/) {
  return {sizeof...(kIndices), {multiply_tile<kIndices + 1>...}};
}

}  // namespace

TileKernels dot_product_tiles() {
  return make_tiles(std::make_integer_sequence<int, kMaxTileRows>());
}

}  // namespace lockstep::cpu
