#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

namespace lockstep {

/// A device's queue in which work waits until the host waits for it: as late as the platform
/// interface allows.
class LateStream {
 public:
  /// Returns the work's place.
  size_t enqueue(std::function<void()> work) {
    const std::lock_guard lock(queue_mutex_);
    queue_.push_back(std::move(work));
    return ++queued_;
  }

  /// Runs the work up to that place, on another thread, and throws what went wrong.
  void wait_for(size_t place) {
    if (done_ < place) std::async(std::launch::async, [&] { run_until(place); }).get();
    const std::lock_guard lock(queue_mutex_);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  size_t end() const { return queued_; }

  /// From now on, work that has waited for a moment runs unasked. Ranks that wait at different
  /// points need that of each other, and any real device does it.
  void start_running_unasked() {
    if (runner_.joinable()) return;
    runner_ = std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        const size_t place = queued_;
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        run_until(place);
      }
    });
  }

  /// Leaves nothing in the queue that could still run unasked.
  void settle() {
    if (runner_.joinable()) run_until(queued_);
  }

  /// No work runs while the host holds this.
  std::unique_lock<std::mutex> hold() { return std::unique_lock(work_mutex_); }

 private:
  void run_until(size_t place) {
    while (done_ < place) {
      const std::lock_guard lock(work_mutex_);
      if (done_ < place) run_next();
    }
  }

  // After a failure, work is skipped until the host has heard of it.
  void run_next() {
    std::unique_lock lock(queue_mutex_);
    const std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    const bool has_failed = failure_ != nullptr;
    lock.unlock();
    try {
      if (!has_failed) work();
    } catch (...) {
      lock.lock();
      failure_ = std::current_exception();
    }
    ++done_;
  }

  std::mutex queue_mutex_;
  std::deque<std::function<void()>> queue_;
  std::exception_ptr failure_;
  std::mutex work_mutex_;
  std::atomic<size_t> queued_ = 0;
  std::atomic<size_t> done_ = 0;
  std::jthread runner_;
};

}  // namespace lockstep
