#pragma once

#include <cstdint>

/// The random numbers of sampling, which are a function of a sample's seed and its tokens so far.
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

/// In [0, 1). `history` is the hash_combine() of all tokens so far, in order.
constexpr double uniform_after(uint64_t history, int64_t seed) {
  const uint64_t bits = hash_combine(history, mix_bits(static_cast<uint64_t>(seed)));
  return static_cast<double>(bits >> 11) * 0x1p-53;
}

}  // namespace lockstep
