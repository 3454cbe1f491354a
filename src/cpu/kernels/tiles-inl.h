// Matrix tiles from plain multiply-adds. Included once per instruction set, by targets.cpp.

namespace lockstep::cpu::HWY_NAMESPACE {

// A strip is two vectors of a panel's outputs. Its sums, weights and one input fill the registers.
constexpr size_t kStrip = 2 * kLanes;
constexpr int kTileRows = HWY_ARCH_X86 && kLanes < 16 ? 6 : kMaxTileRows;
// The strips of a panel take turns over this many lines, which therefore stay in the L1 cache.
constexpr int64_t kLinesPerPass = 96;

/// A lane of a line, or of a row of inputs, holds one number.
struct Float32Lines {
  static constexpr size_t kPerLane = 1;

  static HWY_INLINE Vector widen(Vector lanes, size_t /*part*/) { return lanes; }
};

/// A lane holds two numbers, which widen to float exactly.
struct Bfloat16Lines {
  static constexpr size_t kPerLane = 2;

  static HWY_INLINE Vector widen(Vector lanes, size_t part) {
    const auto bits = hn::BitCast(kWords, lanes);
    if (part == 0) return hn::BitCast(kFloats, hn::ShiftLeft<16>(bits));
    return hn::BitCast(kFloats, bits & hn::Set(kWords, 0xFFFF0000));
  }
};

template <typename Lines, int kRows>
using WideInputs = float[kRows][Lines::kPerLane][kLinesPerPass];

template <typename Lines, int kRows>
HWY_INLINE void widen_inputs(const Tile& pass, WideInputs<Lines, kRows>& wide) {
  for_each_vector(pass.lines, [&](size_t line, size_t count) LOCKSTEP_LOOP_BODY {
    const std::byte* from = pass.in + line * kLaneBytes;
    asm("" : "+r"(from));  // Or g++ copies float32 rows by a string instruction, slow to start.
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row, from += pass.in_stride) {
      const Vector lanes = load(reinterpret_cast<const float*>(from), count);
#pragma GCC unroll 2
      for (size_t part = 0; part < Lines::kPerLane; ++part)
        hn::Store(Lines::widen(lanes, part), kFloats, wide[row][part] + line);
    }
  });
}

// With few rows a strip is twice as wide, for enough chains to hide a multiply-add's latency.
template <int kRows>
constexpr size_t kStripVectors = kRows <= 2 && kStrip < kPanelWidth ? 4 : 2;

// With all of AVX2's registers in use, g++ would pass sums around them and through the stack.
HWY_INLINE void add_product(Vector& sum, Vector a, Vector b) {
#if HWY_TARGET == HWY_AVX2
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum.raw) : "x"(a.raw), "x"(b.raw));
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

template <size_t kOutputs>
HWY_INLINE void prefetch_strip(const std::byte* lanes) {
  __builtin_prefetch(lanes, 0, 2);
  if constexpr (kOutputs == kPanelWidth) __builtin_prefetch(lanes + kLineBytes / 2, 0, 2);
}

// Apart from its caller, whose loops would take some of the registers.
template <typename Lines, int kRows>
HWY_NOINLINE void multiply_strip(const Tile& pass, const WideInputs<Lines, kRows>& in,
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
        weights[i] = Lines::widen(hn::LoadU(kFloats, lanes + i * kLanes), part);
#pragma GCC unroll 24
      for (size_t i = 0; i < kRows * kVectors; ++i)
        add_product(sums[i], splat(in[i / kVectors][part][line]), weights[i % kVectors]);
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
    widen_inputs<Lines, kRows>(pass, in);
    for (size_t column = 0; column < kPanelWidth; column += kStripVectors<kRows> * kLanes) {
      multiply_strip<Lines, kRows>(pass, in, column);
    }
    pass.in += kLinesPerPass * kLaneBytes;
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
