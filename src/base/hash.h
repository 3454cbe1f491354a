#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep {

/// SplitMix64's finaliser: a bijection in which every input bit affects every output bit. Seeded
/// outputs depend on it, so it can never change.
constexpr uint64_t mix_bits(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

constexpr uint64_t hash_combine(uint64_t state, uint64_t value) {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  return mix_bits(mix_bits(state + kGoldenRatio) ^ value);
}

struct Hash128 {
  uint64_t low = 0;
  uint64_t high = 0;

  bool operator==(const Hash128&) const = default;
};

/// XXH3 of some bytes that follow those which hashed to `previous`.
Hash128 hash_bytes(std::string_view bytes, Hash128 previous = {});

}  // namespace lockstep
