// Matrix tiles from plain multiply-adds. Included once per instruction set, by targets.cpp.

namespace lockstep::cpu::HWY_NAMESPACE {

// A strip is two vectors of a panel's outputs. Its sums, weights and one input fill the registers.
constexpr size_t kStrip = 2 * kLanes;
constexpr int kTileRows = HWY_ARCH_X86 && kLanes < 16 ? 6 : kMaxTileRows;
// The strips of a panel take turns over this many lines, which therefore stay in the L1 cache.
constexpr int64_t kLinesPerPass = 64;

/// A lane of a line holds one weight.
struct Float32Lines {
  static constexpr size_t kPerLane = 1;

  static HWY_INLINE Vector weights(Vector lanes, size_t /*part*/) { return lanes; }

  static HWY_INLINE void widen(float* out, const std::byte* in, size_t n) {
    store_as(out, Dtype::kF32, reinterpret_cast<const float*>(in), n);
  }
};

/// A lane of a line holds two weights, which widen to float exactly.
struct Bfloat16Lines {
  static constexpr size_t kPerLane = 2;

  static HWY_INLINE Vector weights(Vector lanes, size_t part) {
    const auto bits = hn::BitCast(kWords, lanes);
    if (part == 0) return hn::BitCast(kFloats, hn::ShiftLeft<16>(bits));
    return hn::BitCast(kFloats, bits & hn::Set(kWords, 0xFFFF0000));
  }

  static HWY_INLINE void widen(float* out, const std::byte* in, size_t n) {
    const hn::Rebind<uint16_t, decltype(kFloats)> halves;
    for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
      uint16_t bits[kLanes] = {};
      std::memcpy(bits, in + i * sizeof(uint16_t), count * sizeof(uint16_t));
      const auto words = hn::PromoteTo(kWords, hn::LoadU(halves, bits));
      hn::StoreU(hn::BitCast(kFloats, hn::ShiftLeft<16>(words)), kFloats, out + i);
    });
  }
};

template <typename Lines, int kRows>
using WideInputs = float[kRows][kLinesPerPass * Lines::kPerLane];

// With few rows a strip is twice as wide, for enough chains to hide a multiply-add's latency.
template <int kRows>
constexpr size_t kStripVectors = kRows <= 2 && kStrip < kPanelWidth ? 4 : 2;

template <size_t kOutputs>
HWY_INLINE void prefetch_strip(const std::byte* lanes) {
  __builtin_prefetch(lanes, 0, 2);
  if constexpr (kOutputs == kPanelWidth) __builtin_prefetch(lanes + kLineBytes / 2, 0, 2);
}

template <typename Lines, int kRows>
HWY_INLINE void multiply_strip(const Tile& pass, const WideInputs<Lines, kRows>& in,
                               size_t column) {
  constexpr size_t kVectors = kStripVectors<kRows>;
  const auto out_at = [&](size_t i) {
    return pass.out + i / kVectors * pass.out_stride + column + i % kVectors * kLanes;
  };
  Vector sums[kRows * kVectors];
#pragma GCC unroll 24
  for (size_t i = 0; i < kRows * kVectors; ++i)
    sums[i] = pass.accumulate ? hn::LoadU(kFloats, out_at(i)) : splat(0);

  const float* lanes = reinterpret_cast<const float*>(pass.panel) + column;
  const std::byte* prefetch = pass.prefetch + column * kLaneBytes;
  for (int64_t line = 0; line < pass.lines; ++line) {
    prefetch_strip<kVectors * kLanes>(prefetch);
#pragma GCC unroll 2
    for (size_t part = 0; part < Lines::kPerLane; ++part) {
      Vector weights[kVectors];
#pragma GCC unroll 4
      for (size_t i = 0; i < kVectors; ++i)
        weights[i] = Lines::weights(hn::LoadU(kFloats, lanes + i * kLanes), part);
#pragma GCC unroll 24
      for (size_t i = 0; i < kRows * kVectors; ++i) {
        const Vector x = splat(in[i / kVectors][line * Lines::kPerLane + part]);
        sums[i] = hn::MulAdd(x, weights[i % kVectors], sums[i]);
      }
    }
    lanes += kPanelWidth;
    prefetch += pass.prefetch_step;
  }
#pragma GCC unroll 24
  for (size_t i = 0; i < kRows * kVectors; ++i) hn::StoreU(sums[i], kFloats, out_at(i));
}

template <typename Lines, int kRows>
void multiply_tile(const Tile& tile) {
  alignas(64) WideInputs<Lines, kRows> in;
  Tile pass = tile;
  for (int64_t done = 0; done < tile.lines; done += kLinesPerPass) {
    pass.lines = std::min(kLinesPerPass, tile.lines - done);
    for (int row = 0; row < kRows; ++row) {
      const std::byte* from = tile.in + row * tile.in_stride + done * kLaneBytes;
      Lines::widen(in[row], from, pass.lines * Lines::kPerLane);
    }
    for (size_t column = 0; column < kPanelWidth; column += kStripVectors<kRows> * kLanes) {
      multiply_strip<Lines, kRows>(pass, in, column);
    }
    pass.panel += kLinesPerPass * kLineBytes;
    pass.prefetch += kLinesPerPass * pass.prefetch_step;
    pass.accumulate = true;
  }
}

template <typename Lines, int... kIndices>
TileKernels make_tiles(std::integer_sequence<int, kIndices...> /*rows*/) {
  return {sizeof...(kIndices), {multiply_tile<Lines, kIndices + 1>...}};
}

template <typename Lines>
TileKernels make_tiles() {
  return make_tiles<Lines>(std::make_integer_sequence<int, kTileRows>());
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
