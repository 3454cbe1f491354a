#pragma once

#include <chrono>
#include <cstddef>
#include <optional>

#include "base/deadline.h"

namespace lockstep::server {

/// How long a client has kept the server waiting over the latest MiB that it sends or takes.
class Pace {
 public:
  static constexpr std::chrono::seconds kPatience{5};

  void begin_wait() { waiting_since_ = Clock::now(); }

  void end_wait(size_t moved_bytes) {
    if (waiting_since_) waited_ += Clock::now() - *waiting_since_;
    waiting_since_.reset();
    moved_bytes_ += moved_bytes;
    if (moved_bytes_ >= 1 << 20) *this = {};
  }

  bool is_stalled() const {
    return waiting_since_ && waited_ + (Clock::now() - *waiting_since_) > kPatience;
  }

 private:
  std::optional<Clock::time_point> waiting_since_;
  Clock::duration waited_{};
  size_t moved_bytes_ = 0;
};

}  // namespace lockstep::server
