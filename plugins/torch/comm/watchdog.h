#pragma once

#include <future>
#include <memory>

#include "comm/process_group.h"

namespace lockstep::aten {

/// Owns a process group, and makes sure that no wait for it outlasts the timeout or an abort.
///
/// Nothing ends a vendor's set-up or a wait in Gloo, and a device's stream only goes on once the
/// group is aborted, which blocks. So a thread does all three, and destroys the group. If it is
/// stuck, it is left behind.
class Watchdog {
 public:
  using Work = c10::intrusive_ptr<c10d::Work>;

  using Connect = std::function<ProcessGroup()>;

  /// Returns at once, so that abort() can end the wait for `connect`, which the other methods make.
  /// `connect` may outlive this object.
  Watchdog(Connect connect, std::chrono::duration<double> timeout);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  const at::Device& device() const;
  /// Returns when a call on the host has ended, or when the stream waits for one on a device. The
  /// call's tensors must own their memory, since it may outlive an exception from here.
  void run(const std::function<Work(c10d::Backend&)>& start);
  /// Throws CommError if a call has failed or was aborted.
  void check() const;
  void abort() noexcept;

 private:
  class State;

  std::shared_ptr<State> state_;
  std::future<void> ended_;
};

}  // namespace lockstep::aten
