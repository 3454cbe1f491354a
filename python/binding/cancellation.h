#pragma once

#include <functional>
#include <mutex>

namespace lockstep::python {

/// What Ctrl-C is to the main thread, for a call on any other: it ends the call's waits.
class Cancellation {
 public:
  /// While it exists, cancelling this thread's call runs `end_wait`. That is for a wait which does
  /// not poll.
  class Hook {
   public:
    explicit Hook(std::function<void()> end_wait);
    Hook(const Hook&) = delete;
    Hook& operator=(const Hook&) = delete;
    ~Hook();
  };

  /// Throws if this thread's call has been cancelled.
  static void poll();

  /// Runs the call on this thread.
  void run(const std::function<void()>& call);
  /// From any thread.
  void cancel();

 private:
  std::mutex mutex_;
  bool is_cancelled_ = false;
  std::function<void()> end_wait_;
};

}  // namespace lockstep::python
