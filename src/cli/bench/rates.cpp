#include "cli/bench/rates.h"

#include <algorithm>
#include <limits>

namespace lockstep::cli {

std::optional<double> joint_decode_rate(const std::vector<std::vector<Arrival>>& streams) {
  double start = 0;
  double end = std::numeric_limits<double>::infinity();
  for (const std::vector<Arrival>& stream : streams) {
    if (stream.empty()) return std::nullopt;
    start = std::max(start, stream.front().seconds);
    end = std::min(end, stream.back().seconds);
  }
  // Each stream is timed between arrivals of its own, so no step is counted in part.
  double rate = 0;
  for (const std::vector<Arrival>& stream : streams) {
    const auto first = std::ranges::lower_bound(stream, start, {}, &Arrival::seconds);
    const auto past = std::ranges::upper_bound(stream, end, {}, &Arrival::seconds);
    if (past - first < 2) return std::nullopt;
    const Arrival& last = *(past - 1);
    rate += static_cast<double>(last.tokens - first->tokens) / (last.seconds - first->seconds);
  }
  return rate;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace lockstep::cli
