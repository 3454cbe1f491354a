// int8 without VNNI. Included once per instruction set, by targets.cpp.

namespace lockstep::cpu::HWY_NAMESPACE {

constexpr hn::ScalableTag<int32_t> kIntegers;

HWY_INLINE void quantize_block(Int8Block& block, const float* x) {
  constexpr float kLevels = 127;
  constexpr float kNegligible = 1e-30F;  // Keeps the inverse finite.
  // As integers NaN is the largest, so it reaches the scale and through that the outputs.
  auto magnitudes = hn::Zero(kIntegers);
  for (size_t i = 0; i < Int8Block::kSize; i += kLanes) {
    magnitudes = hn::Max(magnitudes, hn::BitCast(kIntegers, hn::Abs(hn::LoadU(kFloats, x + i))));
  }
  const float largest = hn::GetLane(hn::BitCast(kFloats, hn::MaxOfLanes(kIntegers, magnitudes)));
  const Vector inverse = splat(largest > kNegligible ? kLevels / largest : 0);

  const hn::Rebind<int8_t, decltype(kIntegers)> bytes;
  auto sum = hn::Zero(kIntegers);
  for (size_t i = 0; i < Int8Block::kSize; i += kLanes) {
    const auto levels = hn::NearestInt(hn::LoadU(kFloats, x + i) * inverse);
    hn::StoreU(hn::DemoteTo(bytes, levels), bytes, block.values + i);
    sum = sum + levels;
  }
  block.scale = largest / kLevels;
  const int64_t total = hn::GetLane(hn::SumOfLanes(kIntegers, sum));
  block.correction = static_cast<int32_t>(-Int8Block::kWeightOffset * total);
}

inline void quantize(Int8Block* out, const std::byte* x, Dtype dtype, size_t n) {
  for (size_t first = 0; first < n; first += Int8Block::kSize) {
    const size_t count = std::min<size_t>(Int8Block::kSize, n - first);
    alignas(64) float wide[Int8Block::kSize];
    const std::byte* from = x + first * size_of(dtype);
    if (dtype == Dtype::kBF16) {
      Bfloat16Lines::widen(wide, from, count);
    } else {
      Float32Lines::widen(wide, from, count);
    }
    std::fill(wide + count, wide + Int8Block::kSize, 0.0F);
    quantize_block(*out++, wide);
  }
}

/// A lane of a line holds four weights. A block's sums stay below 2^24, so floats hold them
/// exactly.
struct Int8Lines {
  static constexpr size_t kPerLane = 4;

  static HWY_INLINE Vector weights(Vector lanes, size_t part) {
    const auto shifted = hn::ShiftRightSame(hn::BitCast(kIntegers, lanes), 8 * part);
    return hn::ConvertTo(kFloats, shifted & hn::Set(kIntegers, 0xFF));
  }

  static HWY_INLINE void widen(float* out, const Int8Block& block) {
    const hn::Rebind<int8_t, decltype(kIntegers)> bytes;
    for (size_t i = 0; i < Int8Block::kSize; i += kLanes) {
      const auto levels = hn::PromoteTo(kIntegers, hn::LoadU(bytes, block.values + i));
      hn::StoreU(hn::ConvertTo(kFloats, levels), kFloats, out + i);
    }
  }
};

template <int kRows>
void multiply_int8_tile(const Tile& tile) {
  alignas(64) WideInputs<Int8Lines, kRows> in;
  alignas(64) float sums[kRows][kPanelWidth];
  Tile pass = tile;
  pass.lines = Int8Block::kLines;
  pass.out = sums[0];
  pass.out_stride = kPanelWidth;
  pass.accumulate = true;
  const auto out_row = [&](int row) { return tile.out + row * tile.out_stride; };
  for (int row = 0; row < kRows; ++row) std::fill_n(out_row(row), kPanelWidth, 0.0F);

  for (int64_t index = 0; index < tile.lines / Int8Block::kLines; ++index) {
    const auto block = [&](int row) -> const Int8Block& {
      return reinterpret_cast<const Int8Block*>(tile.in + row * tile.in_stride)[index];
    };
    for (int row = 0; row < kRows; ++row) {
      Int8Lines::widen(in[row], block(row));
      std::fill_n(sums[row], kPanelWidth, static_cast<float>(block(row).correction));
    }
    for (size_t column = 0; column < kPanelWidth; column += kStrip) {
      multiply_strip<Int8Lines, kRows>(pass, in, column);
    }
    for (int row = 0; row < kRows; ++row)
      add_scaled(out_row(row), sums[row], block(row).scale, kPanelWidth);
    pass.panel += Int8Block::kLines * kLineBytes;
    pass.prefetch += Int8Block::kLines * pass.prefetch_step;
  }

  const auto* scales = reinterpret_cast<const float*>(pass.panel);
  for (int row = 0; row < kRows; ++row) {
    for (size_t i = 0; i < kPanelWidth; ++i) out_row(row)[i] *= scales[i];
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
