#pragma once

#include <atomic>
#include <csignal>
#include <mutex>
#include <thread>

#include "binding/cancellation.h"
#include "binding/interpreter.h"
#include "lockstep/comm/world.h"

namespace lockstep::python {

/// A World in which Ctrl-C ends a wait. An interrupted rank is out of step with its peers, so that
/// fails the job. Collectives are too quick to poll or to change threads for: a signal handler
/// wakes a thread that stands by.
class Membership {
 public:
  /// Waits for all ranks.
  static Owned<Membership> join(const comm::WorldOptions& options);

  explicit Membership(const comm::WorldOptions& options);
  ~Membership() { close(); }

  comm::World& world() { return world_; }

  /// Runs a call that waits for other ranks, without the GIL.
  template <typename Action>
  auto wait(const Action& action) {
    try {
      const InterruptScope scope(this);
      const Cancellation::Hook hook([this] { interrupt(); });
      return without_gil(action);
    } catch (const std::runtime_error&) {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      throw;
    }
  }

  void close();

 private:
  /// While it exists, a SIGINT that is about to raise KeyboardInterrupt fails that world.
  class InterruptScope {
   public:
    explicit InterruptScope(Membership* membership);
    InterruptScope(const InterruptScope&) = delete;
    InterruptScope& operator=(const InterruptScope&) = delete;
    ~InterruptScope() { disarm(); }

   private:
    void disarm();

    bool is_armed_ = false;
  };

  void stand_by();
  void interrupt();

  comm::World world_;
  std::once_flag closing_;
  std::atomic<bool> is_closed_ = false;
  std::thread relay_;
};

/// A part of a job, such as a group, that keeps its world alive.
template <typename T>
struct Member {
  Owned<Membership> membership;
  Owned<T> object;
  bool owns_world = false;

  /// Member::call(&Group::barrier)
  template <typename Method, typename... Args>
  auto call(Method method, const Args&... args) const {
    T& target = *object;
    return membership->wait([&] { return std::invoke(method, target, args...); });
  }

  void close() const {
    if (object.is_inherited()) return;
    without_gil([&] {
      if (owns_world) membership->close();
      object->close();
    });
  }
};

}  // namespace lockstep::python
