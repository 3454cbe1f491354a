// Lines of codes to lines of bfloat16. Included once per instruction set, by targets.cpp.
//
// A power of two changes only a weight's exponent. So both kernels look the rest up in a table of
// 16 values, a vector of bytes at a time, and then add the exponents as integers.

namespace lockstep::cpu::HWY_NAMESPACE {

constexpr hn::ScalableTag<uint8_t> kCodes;
constexpr hn::ScalableTag<int16_t> kCodedHalves;
constexpr size_t kVectorBytes = hn::MaxLanes(kCodes);
using CodeVector = hn::Vec<decltype(kCodes)>;
using HalfVector = hn::Vec<decltype(kCodedHalves)>;

/// The same part of two consecutive lines.
struct LinePair {
  static HWY_INLINE LinePair interleave(CodeVector low, CodeVector high) {
    return {hn::BitCast(kCodedHalves, hn::InterleaveLower(kCodes, low, high)),
            hn::BitCast(kCodedHalves, hn::InterleaveUpper(kCodes, low, high))};
  }

  HWY_INLINE void store(std::byte* out) const {
    hn::Store(first, kCodedHalves, reinterpret_cast<int16_t*>(out));
    hn::Store(second, kCodedHalves, reinterpret_cast<int16_t*>(out + kLineBytes));
  }

  HalfVector first;
  HalfVector second;
};

/// Sixteen values of 16 bits.
struct HalfTable {
  static HWY_INLINE HalfTable of(const uint16_t* values) {
    const hn::Full128<uint8_t> block;
    const auto* bytes = reinterpret_cast<const uint8_t*>(values);
    const auto first = hn::LoadU(block, bytes);
    const auto second = hn::LoadU(block, bytes + 16);
    alignas(16) uint8_t split[32];
    hn::Store(hn::ConcatEven(block, second, first), block, split);
    hn::Store(hn::ConcatOdd(block, second, first), block, split + 16);
    return {hn::LoadDup128(kCodes, split), hn::LoadDup128(kCodes, split + 16)};
  }

  HWY_INLINE LinePair look_up(CodeVector indices) const {
    return LinePair::interleave(hn::TableLookupBytes(low, indices),
                                hn::TableLookupBytes(high, indices));
  }

  CodeVector low;
  CodeVector high;
};

HWY_INLINE CodeVector load_codes(const std::byte* codes) {
  return hn::Load(kCodes, reinterpret_cast<const uint8_t*>(codes));
}

// The subnormal codes, and then the others as if their exponent were 0, in steps of 2^-10.
constexpr uint16_t kFp8Steps[16] = {0, 2, 4, 6, 8, 10, 12, 14, 8, 9, 10, 11, 12, 13, 14, 15};

constexpr std::array<uint16_t, 16> kUnscaledFp8 = [] {
  std::array<uint16_t, 16> bits{};
  for (size_t i = 0; i < bits.size(); ++i)
    bits[i] = std::bit_cast<uint32_t>(static_cast<float>(kFp8Steps[i]) * 0x1p-10F) >> 16;
  return bits;
}();

// Weights are finite, so only a KV cache pays for its NaNs.
template <bool kKeepsNan>
HWY_INLINE void decode_fp8_lines(const CodeLines& run, const HalfTable& table) {
  const HalfVector sign_and_exponent = hn::Set(kCodedHalves, static_cast<int16_t>(0x8780));
  const auto [codes, lines, scales, out, prefetch, prefetch_step] = run;
  for (int64_t line = 0; line < lines; ++line) {
    prefetch_strip<kPanelWidth>(prefetch + line * prefetch_step);
#pragma GCC unroll 4
    for (size_t at = 0; at < kLineBytes; at += kVectorBytes) {
      const CodeVector code = load_codes(codes + line * kLineBytes + at);
      const CodeVector normal = (code & hn::Set(kCodes, 7)) | hn::Set(kCodes, 8);
      const CodeVector magnitude = code & hn::Set(kCodes, 0x7F);
      const CodeVector index = hn::Min(magnitude, normal);
      CodeVector high = hn::TableLookupBytes(table.high, index);
      if constexpr (kKeepsNan)  // The code's exponent then raises this one to all ones.
        high = hn::IfThenElse(magnitude == hn::Set(kCodes, 0x7F), hn::Set(kCodes, 0x78), high);
      const LinePair base = LinePair::interleave(hn::TableLookupBytes(table.low, index), high);
      const LinePair wide = LinePair::interleave(code, code);
      const LinePair weights{base.first + (hn::ShiftRight<4>(wide.first) & sign_and_exponent),
                             base.second + (hn::ShiftRight<4>(wide.second) & sign_and_exponent)};
      weights.store(out + 2 * line * kLineBytes + at);
    }
  }
}

inline bool decode_fp8(const CodeLines& run) {
  if (run.scales == nullptr) {
    decode_fp8_lines<true>(run, HalfTable::of(kUnscaledFp8.data()));
    return true;
  }
  float scale = 0;
  std::memcpy(&scale, run.scales, sizeof scale);
  if (!(scale >= 0x1p-110F && scale <= 0x1p110F)) return false;
  float values[16];
  for (size_t i = 0; i < 16; ++i) values[i] = static_cast<float>(kFp8Steps[i]) * (scale * 0x1p-10F);
  uint16_t rounded[16];
  store_as(rounded, Dtype::kBF16, values, 16);
  decode_fp8_lines<false>(run, HalfTable::of(rounded));
  return true;
}

HWY_INLINE HalfVector raise_unless_zero(HalfVector values, HalfVector exponents) {
  return hn::IfThenZeroElse(values == hn::Zero(kCodedHalves), values + exponents);
}

inline bool decode_mxfp4(const CodeLines& run) {
  constexpr int64_t kBlockLines = 4;
  // The table is for this scale, the least at which 0.5 is a normal bfloat16. At the other, 6 is
  // still finite. A negative zero becomes a positive one, which no sum notices.
  constexpr uint32_t kLeast = 2;
  constexpr uint32_t kGreatest = 252;
  static constexpr uint16_t kValues[16] = {0,      0x0080, 0x0100, 0x0140, 0x0180, 0x01C0,
                                           0x0200, 0x0240, 0,      0x8080, 0x8100, 0x8140,
                                           0x8180, 0x81C0, 0x8200, 0x8240};
  const HalfTable table = HalfTable::of(kValues);
  const hn::Rebind<uint8_t, decltype(kWords)> scale_bytes;
  const auto [codes, lines, scales, out, prefetch, prefetch_step] = run;
  auto widest = hn::Zero(kWords);
  for (int64_t line = 0; line < lines; line += kBlockLines) {
    for (int64_t i = line; i < line + kBlockLines; ++i)
      prefetch_strip<kPanelWidth>(prefetch + i * prefetch_step);
    const auto* block = reinterpret_cast<const uint8_t*>(scales) + line / kBlockLines * kPanelWidth;
    for (size_t at = 0; at < kLineBytes; at += kVectorBytes) {
      const auto raise = hn::PromoteTo(kWords, hn::LoadU(scale_bytes, block + at / kLaneBytes)) -
                         hn::Set(kWords, kLeast);
      widest = hn::Max(widest, raise);
      const HalfVector exponents =
          hn::BitCast(kCodedHalves, hn::ShiftLeft<7>(raise) | hn::ShiftLeft<23>(raise));
#pragma GCC unroll 8
      for (int64_t half = 0; half < 2 * kBlockLines; ++half) {
        const CodeVector both = load_codes(codes + (line + half / 2) * kLineBytes + at);
        const LinePair base =
            table.look_up(half % 2 == 0 ? both & hn::Set(kCodes, 15) : hn::ShiftRight<4>(both));
        const LinePair weights{raise_unless_zero(base.first, exponents),
                               raise_unless_zero(base.second, exponents)};
        weights.store(out + (4 * line + 2 * half) * kLineBytes + at);
      }
    }
  }
  return hn::AllFalse(kWords, widest > hn::Set(kWords, kGreatest - kLeast));
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
