#pragma once

#include <mutex>
#include <string>

namespace lockstep::comm {

/// What a world closes along with itself: a communicator or a queue.
class Resource {
 public:
  virtual ~Resource() = default;

  /// Wakes a thread that waits in it and frees what it holds. Later calls report `reason`.
  virtual void close(const std::string& reason) = 0;
};

/// Takes a mutex that calls hold while they wait. If one does, `interrupt` must make it return.
template <typename Interrupt>
std::unique_lock<std::mutex> lock_out_callers(std::mutex& mutex, const Interrupt& interrupt) {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (lock) return lock;
  interrupt();
  lock.lock();
  return lock;
}

}  // namespace lockstep::comm
