#include "base/os/progress.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>

#include "base/env.h"
#include "base/os/outlet.h"

namespace lockstep {
namespace {

constexpr std::chrono::milliseconds kRedrawInterval{100};
constexpr int kBarWidth = 20;
constexpr const char* kEraseRest = "\x1b[K";

size_t terminal_width() {
  winsize size{};
  const bool known = ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  return known ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar(bool wanted)
    : enabled_(wanted && ::isatty(STDERR_FILENO) == 1 && env("TERM") != "dumb") {}

bool ProgressBar::due() const { return enabled_ && Clock::now() >= next_draw_; }

double ProgressBar::elapsed_seconds() const {
  return std::chrono::duration<double>(Clock::now() - start_).count();
}

std::string ProgressBar::time_left(double fraction) {
  if (first_fraction_ < 0) first_fraction_ = fraction;
  if (fraction <= first_fraction_) return "--:--";
  const double pace = elapsed_seconds() / (fraction - first_fraction_);
  const auto seconds = static_cast<int64_t>(pace * (1 - fraction));
  return fmt::format("{:02}:{:02}", seconds / 60, seconds % 60);
}

void ProgressBar::draw(double fraction, std::string_view text) {
  if (!enabled_) return;
  std::string line;
  if (fraction >= 0) {
    fraction = std::min(fraction, 1.0);
    const std::string filled(static_cast<size_t>(fraction * kBarWidth), '#');
    line = fmt::format("{:3}% [{:<{}}] {} left, ", static_cast<int>(fraction * 100), filled,
                       kBarWidth, time_left(fraction));
  }
  line += text;
  line.resize(std::min(line.size(), terminal_width() - 1));  // A wrapped line cannot be redrawn.
  // The cursor rests at the line's start, so that another writer's message replaces the bar.
  print_to_standard_error(line + kEraseRest + '\r');
  visible_ = true;
  next_draw_ = Clock::now() + kRedrawInterval;
}

void ProgressBar::clear() {
  if (visible_) print_to_standard_error(kEraseRest);
  visible_ = false;
}

std::string format_bytes(double bytes) {
  if (bytes >= 1e9) return fmt::format("{:.2f} GB", bytes / 1e9);
  if (bytes >= 1e6) return fmt::format("{:.1f} MB", bytes / 1e6);
  if (bytes >= 1e3) return fmt::format("{:.1f} kB", bytes / 1e3);
  return fmt::format("{:.0f} B", bytes);
}

}  // namespace lockstep
