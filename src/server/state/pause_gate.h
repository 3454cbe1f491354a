#pragma once

#include <atomic>
#include <mutex>
#include <shared_mutex>

#include "lockstep/engine.h"

namespace lockstep::server {

/// If a request reaches the engine just as a pause begins, the engine fails it. This gate stops
/// such a request before it is submitted, so that the server can submit it after the pause. Any
/// thread may call it.
class PauseGate {
 public:
  explicit PauseGate(Engine& engine) : engine_(engine) {}

  bool is_closed() const { return is_pausing_ || engine_.is_paused(); }

  /// Returns whether it was called.
  template <typename Submit>
  bool unless_closed(const Submit& submit) {
    if (is_closed()) return false;  // Also keeps a stream of readers from starving pause().
    const std::shared_lock passing(mutex_);
    if (is_closed()) return false;
    submit();
    return true;
  }

  void pause(const ControlOptions& options) {
    const Closing closing(*this);
    engine_.pause(options);
  }

 private:
  struct Closing {
    explicit Closing(PauseGate& owner) : gate(owner) {
      gate.is_pausing_ = true;
      const std::unique_lock all_have_passed(gate.mutex_);
    }
    ~Closing() { gate.is_pausing_ = false; }

    PauseGate& gate;
  };

  Engine& engine_;
  std::shared_mutex mutex_;
  std::atomic<bool> is_pausing_ = false;
};

}  // namespace lockstep::server
