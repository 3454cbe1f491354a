#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace lockstep::cli {

/// A moment at which a stream delivered tokens.
struct Arrival {
  double seconds = 0;
  int64_t tokens = 0;  ///< In all, so far.
};

/// Tokens per second over all streams, in the time when each had begun and none had ended. Nothing
/// if that time is too short to measure.
std::optional<double> joint_decode_rate(const std::vector<std::vector<Arrival>>& streams);

double median(std::vector<double> values);

}  // namespace lockstep::cli
