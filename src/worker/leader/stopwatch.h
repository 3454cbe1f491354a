#pragma once

#include <chrono>

namespace lockstep::worker {

/// Adds up the time since its construction, less the time of its pauses, which may nest.
class Stopwatch {
 public:
  class [[nodiscard]] Pause {
   public:
    explicit Pause(Stopwatch& watch) : watch_(watch) {
      if (watch_.pauses_++ == 0) watch_.total_ += Clock::now() - watch_.start_;
    }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause() {
      if (--watch_.pauses_ == 0) watch_.start_ = Clock::now();
    }

   private:
    Stopwatch& watch_;
  };

  auto leave_out(const auto& work) {
    const Pause pause(*this);
    return work();
  }

  /// Up to the last pause.
  double seconds() const { return std::chrono::duration<double>(total_).count(); }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point start_ = Clock::now();
  Clock::duration total_{};
  int pauses_ = 0;
};

}  // namespace lockstep::worker
