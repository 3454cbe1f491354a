#pragma once

#include <chrono>
#include <string>
#include <string_view>

namespace lockstep {

/// One line on standard error that is redrawn in place. It shows only on a terminal, and erases
/// itself when destroyed.
class ProgressBar {
 public:
  explicit ProgressBar(bool wanted = true);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { clear(); }

  /// Whether it is time to draw again. Drawing more often would only cost time.
  bool due() const;
  /// Draws `text`, after a bar and the time left if `fraction` is known, that is, not negative.
  void draw(double fraction, std::string_view text);
  /// Erases the line, to make room for a message.
  void clear();

  double elapsed_seconds() const;

 private:
  using Clock = std::chrono::steady_clock;

  std::string time_left(double fraction);

  bool enabled_;
  bool visible_ = false;
  double first_fraction_ = -1;  // Above 0 for resumed work, which took none of our time.
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_draw_ = start_;
};

/// "269.1 MB"
std::string format_bytes(double bytes);

}  // namespace lockstep
