// Tiles on the dot products of Arm's BF16 and I8MM extensions, which Highway 1.0 doesn't emit.

#if defined(__aarch64__)

#include <arm_neon.h>

#include <cstring>
#include <utility>

#include "cpu/kernels/targets.h"

#define LOCKSTEP_NEON_DOTS gnu::target("arch=armv8.2-a+bf16+i8mm")

namespace lockstep::cpu {
namespace {

constexpr int kNeonLanes = 4;
constexpr size_t kNeonBytes = kNeonLanes * kLaneBytes;
constexpr int kNeonRows = 6;

// A strip is a whole line or, with more rows, one of its two cache lines. Its sums take at most 24
// of the 32 registers.
template <int kRows>
constexpr int kStripVectors = kRows <= kNeonRows / 2 ? 8 : 4;

// The dot products are assembly, since their intrinsics need a whole file built for a later Arm.
// Both take the inputs' first lane. If g++ could reorder them, it would run out of registers.

[[LOCKSTEP_NEON_DOTS, gnu::always_inline]] inline void add_dot(float32x4_t& sums,
                                                               uint8x16_t weights, float inputs) {
  asm volatile("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sums) : "w"(weights), "w"(inputs));
}

[[LOCKSTEP_NEON_DOTS, gnu::always_inline]] inline void add_dot(int32x4_t& sums, uint8x16_t weights,
                                                               float inputs) {
  asm volatile("usdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(weights), "w"(inputs));
}

// Adds the products of the strip that starts at `column`.
template <typename Sums, int kRows, int kVectors>
[[LOCKSTEP_NEON_DOTS, gnu::always_inline]] inline void add_strip(Sums (&sums)[kRows][kVectors],
                                                                 const Tile& tile, int column) {
  const std::byte* in = tile.in;
  const auto* lanes = reinterpret_cast<const uint8_t*>(tile.panel) + column * kLaneBytes;
  const std::byte* prefetch = tile.prefetch + column * kLaneBytes;
#pragma GCC unroll 1
  for (int64_t line = 0; line < tile.lines; ++line) {
    __builtin_prefetch(prefetch, 0, 2);
    if constexpr (kVectors * kNeonLanes == kPanelWidth)
      __builtin_prefetch(prefetch + kLineBytes / 2, 0, 2);
    float inputs[kRows];
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row)
      std::memcpy(&inputs[row], in + row * tile.in_stride, kLaneBytes);
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      const uint8x16_t weights = vld1q_u8(lanes + i * kNeonBytes);
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) add_dot(sums[row][i], weights, inputs[row]);
    }
    in += kLaneBytes;
    lanes += kLineBytes;
    prefetch += tile.prefetch_step;
  }
}

template <int kRows>
[[LOCKSTEP_NEON_DOTS]] void multiply_bfloat16_on_neon(const Tile& tile) {
  constexpr int kVectors = kStripVectors<kRows>;
  for (int column = 0; column < kPanelWidth; column += kVectors * kNeonLanes) {
    const auto out_at = [out = tile.out + column, stride = tile.out_stride](int i) {
      return out + i / kVectors * stride + i % kVectors * kNeonLanes;
    };
    float32x4_t sums[kRows][kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i)
      sums[i / kVectors][i % kVectors] = tile.accumulate ? vld1q_f32(out_at(i)) : vdupq_n_f32(0);
    add_strip(sums, tile, column);
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i)
      vst1q_f32(out_at(i), sums[i / kVectors][i % kVectors]);
  }
}

// `pass` is one block of each row, and that block's lines.
template <int kRows>
[[LOCKSTEP_NEON_DOTS, gnu::always_inline]] inline void add_int8_block(
    float (&totals)[kRows][kPanelWidth], const Tile& pass) {
  constexpr int kVectors = kStripVectors<kRows>;
  const auto block = [&](int row) {
    return reinterpret_cast<const Int8Block*>(pass.in + row * pass.in_stride);
  };
  for (int column = 0; column < kPanelWidth; column += kVectors * kNeonLanes) {
    int32x4_t sums[kRows][kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i)
      sums[i / kVectors][i % kVectors] = vdupq_n_s32(block(i / kVectors)->correction);
    add_strip(sums, pass, column);
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      float* const total = &totals[i / kVectors][column + i % kVectors * kNeonLanes];
      const float32x4_t sum = vcvtq_f32_s32(sums[i / kVectors][i % kVectors]);
      vst1q_f32(total, vfmaq_n_f32(vld1q_f32(total), sum, block(i / kVectors)->scale));
    }
  }
}

template <int kRows>
[[LOCKSTEP_NEON_DOTS]] void multiply_int8_on_neon(const Tile& tile) {
  float totals[kRows][kPanelWidth] = {};
  Tile pass = tile;
  pass.lines = Int8Block::kLines;
  for (int64_t done = 0; done < tile.lines; done += Int8Block::kLines) {
    add_int8_block(totals, pass);
    pass.in += sizeof(Int8Block);
    pass.panel += Int8Block::kLines * kLineBytes;
    pass.prefetch += Int8Block::kLines * pass.prefetch_step;
  }
  const auto* scales = reinterpret_cast<const float*>(pass.panel);
  for (int row = 0; row < kRows; ++row) {
    for (int i = 0; i < kPanelWidth; i += kNeonLanes) {
      vst1q_f32(tile.out + row * tile.out_stride + i,
                vmulq_f32(vld1q_f32(totals[row] + i), vld1q_f32(scales + i)));
    }
  }
}

template <int... kIndices>
DotTiles make_neon_tiles(std::integer_sequence<int, kIndices...> /*rows*/) {
  return {.bfloat16 = {sizeof...(kIndices), {multiply_bfloat16_on_neon<kIndices + 1>...}},
          .int8 = {sizeof...(kIndices), {multiply_int8_on_neon<kIndices + 1>...}}};
}

}  // namespace

DotTiles neon_dot_tiles() { return make_neon_tiles(std::make_integer_sequence<int, kNeonRows>()); }

}  // namespace lockstep::cpu

#endif
