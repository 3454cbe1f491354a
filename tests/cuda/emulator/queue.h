#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

namespace lockstep::gpu::emulator {

/// A stream's work, which runs on a thread of its own and as late as the rules allow: only as far
/// as somebody waits for it. After an error it runs no more, as on a device.
class Queue {
 public:
  Queue() : thread_(&Queue::work, this) {}
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  ~Queue() {
    {
      const std::lock_guard lock(mutex_);
      is_closed_ = true;
    }
    changed_.notify_all();
    thread_.join();
  }

  /// Returns the place after it. Work that a peer may wait for cannot be put off.
  uint64_t push(std::function<void()> task, bool is_urgent = false) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    ++queued_;
    if (is_urgent) wanted_ = queued_;
    if (is_urgent) changed_.notify_all();
    return queued_;
  }

  bool has_reached(uint64_t place) {
    const std::lock_guard lock(mutex_);
    return done_ >= place;
  }

  bool run_to(uint64_t place, std::chrono::microseconds limit) {
    std::unique_lock lock(mutex_);
    wanted_ = std::max(wanted_, place);
    changed_.notify_all();
    const bool has_ended =
        progress_.wait_for(lock, limit, [&] { return done_ >= place || error_; });
    if (error_) std::rethrow_exception(error_);
    return has_ended;
  }

 private:
  void work() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return is_closed_ || (done_ < wanted_ && !error_); });
      if (is_closed_) return;
      std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      std::exception_ptr error;
      try {
        std::exchange(task, nullptr)();
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      error_ = error;
      if (++done_ == wanted_ || error) progress_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::condition_variable progress_;
  std::deque<std::function<void()>> tasks_;
  uint64_t queued_ = 0;
  uint64_t wanted_ = 0;
  uint64_t done_ = 0;
  std::exception_ptr error_;
  bool is_closed_ = false;
  std::thread thread_;
};

}  // namespace lockstep::gpu::emulator
