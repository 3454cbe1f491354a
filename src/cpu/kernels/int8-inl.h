// int8 without VNNI. Included once per instruction set, by targets.cpp.

#if HWY_ARCH_X86
#define LOCKSTEP_IN_VECTOR "+v"
#else
#define LOCKSTEP_IN_VECTOR "+w"
#endif

namespace lockstep::cpu::HWY_NAMESPACE {

constexpr hn::ScalableTag<int32_t> kIntegers;

HWY_INLINE void quantize_block(Int8Block& block, const float* x) {
  constexpr float kLevels = 127;
  constexpr float kNegligible = 1e-30F;  // Keeps the inverse finite.
  // As integers NaN is the largest, so it reaches the scale and through that the outputs.
  auto magnitudes = hn::Zero(kIntegers);
#pragma GCC unroll 4
  for (size_t i = 0; i < Int8Block::kSize; i += kLanes) {
    magnitudes = hn::Max(magnitudes, hn::BitCast(kIntegers, hn::Abs(hn::LoadU(kFloats, x + i))));
  }
  const float largest = hn::GetLane(hn::BitCast(kFloats, hn::MaxOfLanes(kIntegers, magnitudes)));
  const Vector inverse = splat(largest > kNegligible ? kLevels / largest : 0);

  const hn::Rebind<int8_t, decltype(kIntegers)> bytes;
  auto sum = hn::Zero(kIntegers);
#pragma GCC unroll 4
  for (size_t i = 0; i < Int8Block::kSize; i += kLanes) {
    const auto levels = hn::NearestInt(hn::LoadU(kFloats, x + i) * inverse);
    hn::StoreU(hn::DemoteTo(bytes, levels), bytes, block.values + i);
    sum = sum + levels;
  }
  block.scale = largest / kLevels;
  const int64_t total = hn::GetLane(hn::SumOfLanes(kIntegers, sum));
  block.correction = static_cast<int32_t>(-Int8Block::kWeightOffset * total);
}

HWY_INLINE void widen_row(float* out, const std::byte* in, size_t n) {
  const hn::Rebind<uint16_t, decltype(kFloats)> halves;
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    uint16_t bits[kLanes] = {};
    std::memcpy(bits, in + i * sizeof(uint16_t), count * sizeof(uint16_t));
    const auto words = hn::PromoteTo(kWords, hn::LoadU(halves, bits));
    hn::StoreU(hn::BitCast(kFloats, hn::ShiftLeft<16>(words)), kFloats, out + i);
  });
}

inline void quantize(Int8Block* out, const std::byte* x, Dtype dtype, size_t n) {
  constexpr size_t kRun = size_t{8} * Int8Block::kSize;
  alignas(64) float wide[kRun];
  for (size_t first = 0; first < n; first += kRun) {
    const size_t count = std::min(kRun, n - first);
    const std::byte* from = x + first * size_of(dtype);
    if (dtype == Dtype::kBF16) {
      widen_row(wide, from, count);
    } else {
      store_as(wide, Dtype::kF32, reinterpret_cast<const float*>(from), count);
    }
    std::fill(wide + count, wide + round_up(count, Int8Block::kSize), 0.0F);
    for (size_t i = 0; i < count; i += Int8Block::kSize) quantize_block(*out++, wide + i);
  }
}

// Products are of 16-bit pairs: a lane's even bytes with each other, and then its odd ones.
constexpr hn::ScalableTag<int16_t> kShorts;
using Integers = hn::Vec<decltype(kIntegers)>;
using BlockPairs = int32_t[2][Int8Block::kLines];

HWY_INLINE void widen_block(BlockPairs& pairs, const Int8Block& block) {
  for (size_t line = 0; line < Int8Block::kLines; line += kLanes) {
    const auto* bytes = reinterpret_cast<const int16_t*>(block.values + line * kLaneBytes);
    const auto both = hn::LoadU(kShorts, bytes);
    const auto even = hn::ShiftRight<8>(hn::ShiftLeft<8>(both));
    hn::StoreU(hn::BitCast(kIntegers, even), kIntegers, pairs[0] + line);
    hn::StoreU(hn::BitCast(kIntegers, hn::ShiftRight<8>(both)), kIntegers, pairs[1] + line);
  }
}

HWY_INLINE auto load_weight_pairs(const std::byte* lanes, size_t part) {
  const hn::ScalableTag<uint16_t> halves;
  const auto both = hn::LoadU(halves, reinterpret_cast<const uint16_t*>(lanes));
  return hn::BitCast(kShorts, part == 0 ? both & hn::Set(halves, 0xFF) : hn::ShiftRight<8>(both));
}

HWY_INLINE Integers multiply_pairs(hn::Vec<decltype(kShorts)> weights, int32_t inputs) {
  Integers odd = hn::Zero(kIntegers);
  const auto x = hn::BitCast(kShorts, hn::Set(kIntegers, inputs));
  const Integers even = hn::ReorderWidenMulAccumulate(kIntegers, weights, x, odd, odd);
  return hn::RearrangeToOddPlusEven(even, odd);
}

// `pass` starts at one block of each row, and at that block's lines.
template <int kRows>
HWY_INLINE void multiply_int8_strip(const Tile& pass, const BlockPairs (&in)[kRows],
                                    size_t column) {
  const auto block = [&](int row) {
    return reinterpret_cast<const Int8Block*>(pass.in + row * pass.in_stride);
  };
  Integers sums[kRows][2];
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row)
    sums[row][0] = sums[row][1] = hn::Set(kIntegers, block(row)->correction);

  const std::byte* lanes = pass.panel + column * kLaneBytes;
  const std::byte* prefetch = pass.prefetch + column * kLaneBytes;
#pragma GCC unroll 1
  for (int line = 0; line < Int8Block::kLines; ++line) {
    prefetch_strip<kStrip>(prefetch);
#pragma GCC unroll 2
    for (size_t part = 0; part < 2; ++part) {
      const auto low = load_weight_pairs(lanes, part);
      const auto high = load_weight_pairs(lanes + kLanes * kLaneBytes, part);
#pragma GCC unroll 12
      for (int row = 0; row < kRows; ++row) {
        sums[row][0] = sums[row][0] + multiply_pairs(low, in[row][part][line]);
        sums[row][1] = sums[row][1] + multiply_pairs(high, in[row][part][line]);
        // Without this, g++ would reorder the sums, and run out of registers.
        asm("" : LOCKSTEP_IN_VECTOR(sums[row][0].raw), LOCKSTEP_IN_VECTOR(sums[row][1].raw));
      }
    }
    lanes += kLineBytes;
    prefetch += pass.prefetch_step;
  }
#pragma GCC unroll 24
  for (int i = 0; i < kRows * 2; ++i) {
    float* out = pass.out + i / 2 * pass.out_stride + column + i % 2 * kLanes;
    const Vector earlier = pass.accumulate ? hn::LoadU(kFloats, out) : splat(0);
    const Vector sum = hn::ConvertTo(kFloats, sums[i / 2][i % 2]);
    hn::StoreU(hn::MulAdd(sum, splat(block(i / 2)->scale), earlier), kFloats, out);
  }
}

template <int kRows>
void multiply_int8_tile(const Tile& tile) {
  alignas(64) BlockPairs in[kRows];
  Tile pass = tile;
  for (int64_t done = 0; done < tile.lines; done += Int8Block::kLines) {
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row)
      widen_block(in[row], *reinterpret_cast<const Int8Block*>(pass.in + row * pass.in_stride));
    for (size_t column = 0; column < kPanelWidth; column += kStrip) {
      multiply_int8_strip<kRows>(pass, in, column);
    }
    pass.in += sizeof(Int8Block);
    pass.panel += Int8Block::kLines * kLineBytes;
    pass.prefetch += Int8Block::kLines * pass.prefetch_step;
    pass.accumulate = true;
  }

  const auto* scales = reinterpret_cast<const float*>(pass.panel);
  for (int row = 0; row < kRows; ++row) {
    float* const out = tile.out + row * tile.out_stride;
    for (size_t i = 0; i < kPanelWidth; i += kLanes)
      store(load(out + i, kLanes) * load(scales + i, kLanes), out + i, kLanes);
  }
}

template <int... kIndices>
TileKernels make_int8_tiles(std::integer_sequence<int, kIndices...> /*rows*/) {
  return {sizeof...(kIndices), {multiply_int8_tile<kIndices + 1>...}};
}

template <int kMaxRows = kTileRows>
TileKernels make_int8_tiles() {
  return make_int8_tiles(std::make_integer_sequence<int, kMaxRows>());
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
