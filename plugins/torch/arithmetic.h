#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace lockstep::aten {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

inline int64_t sum_of(const std::vector<int64_t>& terms) {
  return std::reduce(terms.begin(), terms.end());
}

/// The first (total mod parts) are one longer.
inline std::vector<int64_t> even_shares(int64_t total, int parts) {
  std::vector<int64_t> shares(parts);
  for (int i = 0; i < parts; ++i) shares[i] = total / parts + (i < total % parts ? 1 : 0);
  return shares;
}

}  // namespace lockstep::aten
