#pragma once

#include <bit>
#include <cstdint>

namespace lockstep {

/// The upper half of a float. Narrowing rounds to nearest, ties to even.
struct BFloat16 {
  uint16_t bits = 0;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = wide + 0x7FFF + ((wide >> 16) & 1);
    const bool is_nan = (wide & 0x7FFFFFFF) > 0x7F800000;
    bits = static_cast<uint16_t>(is_nan ? (wide >> 16) | 0x40 : rounded >> 16);
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

/// IEEE binary16. Narrowing rounds to nearest, ties to even. Neither direction depends on whether
/// the calling thread flushes denormals.
struct Float16 {
  uint16_t bits = 0;

  Float16() = default;
  explicit Float16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = static_cast<uint16_t>(((wide >> 16) & 0x8000) | narrow_magnitude(wide & 0x7FFFFFFF));
  }

  explicit operator float() const {
    const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
    const uint32_t magnitude = bits & 0x7FFFU;
    uint32_t wide = (magnitude << 13) + kExponentGap;
    if (magnitude >= 0x7C00) wide += kExponentGap;  // Infinity or NaN.
    if (magnitude < 0x0400)
      wide = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return std::bit_cast<float>(sign | wide);
  }

 private:
  static constexpr uint32_t kExponentGap = (127 - 15) << 23;

  static uint32_t narrow_magnitude(uint32_t wide) {
    if (wide > 0x7F800000) return 0x7E00;   // NaN
    if (wide >= 0x47800000) return 0x7C00;  // 65536 and above
    if (wide < 0x38800000) {
      // A denormal: the last place of 0.5 is 2^-24, so the addition does the rounding.
      return std::bit_cast<uint32_t>(std::bit_cast<float>(wide) + 0.5F) - 0x3F000000;
    }
    return (wide - kExponentGap + 0xFFF + ((wide >> 13) & 1)) >> 13;
  }
};

}  // namespace lockstep
