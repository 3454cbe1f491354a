#pragma once

#include <algorithm>
#include <chrono>
#include <climits>

namespace lockstep {

using Clock = std::chrono::steady_clock;

/// Cuts a span, even an infinite one, to what can be added to a time point: about 30 years.
inline Clock::duration to_clock(std::chrono::duration<double> span) {
  constexpr std::chrono::duration<double> kLongest{1e9};
  return std::chrono::duration_cast<Clock::duration>(std::min(span, kLongest));
}

inline double to_seconds(Clock::duration span) {
  return std::chrono::duration<double>(span).count();
}

/// The time at which a wait gives up.
class Deadline {
 public:
  explicit Deadline(Clock::time_point when) : when_(when) {}
  static Deadline after(std::chrono::duration<double> span) {
    return Deadline(Clock::now() + to_clock(span));
  }
  static Deadline never() { return Deadline(Clock::time_point::max()); }

  bool passed() const { return Clock::now() >= when_; }

  /// The time left, as poll() takes it.
  int poll_timeout() const {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(when_ - Clock::now());
    return static_cast<int>(std::clamp<int64_t>(left.count(), 0, INT_MAX));
  }

 private:
  Clock::time_point when_;
};

}  // namespace lockstep
