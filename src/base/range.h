#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace lockstep {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

/// [begin, end)
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
  constexpr bool empty() const { return end == begin; }
  constexpr Range scaled(int64_t factor) const { return {begin * factor, end * factor}; }
  constexpr Range shifted(int64_t by) const { return {begin + by, end + by}; }
  bool operator==(const Range&) const = default;
};

/// Piece `index` of `total` cut into `parts`. The first total % parts pieces are one longer.
constexpr Range even_share(int64_t total, int64_t parts, int64_t index) {
  const int64_t length = total / parts;
  const int64_t longer = total % parts;
  const int64_t begin = index * length + std::min(index, longer);
  return {begin, begin + length + (index < longer ? 1 : 0)};
}

inline std::vector<Range> laid_end_to_end(std::span<const int64_t> lengths) {
  std::vector<Range> ranges;
  for (const int64_t length : lengths)
    ranges.push_back(Range{0, length}.shifted(ranges.empty() ? 0 : ranges.back().end));
  return ranges;
}

}  // namespace lockstep
