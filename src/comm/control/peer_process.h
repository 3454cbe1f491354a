#pragma once

#include <optional>
#include <string>

#include "base/os/fd.h"

namespace lockstep::comm {

/// The process at the other end of a Unix socket. Its end shows here even while children that it
/// forked keep the socket open.
class PeerProcess {
 public:
  PeerProcess() = default;
  explicit PeerProcess(const Fd& socket);

  /// Becomes readable when the process ends. Negative if the process cannot be watched.
  int fd() const { return pidfd_.get(); }
  /// "died of SIGKILL" or "exited with status 1", if the kernel tells.
  std::optional<std::string> fate() const;

 private:
  std::optional<int> status_before_reaping() const;
  std::optional<int> status_after_reaping() const;

  int pid_ = 0;
  Fd pidfd_;
};

}  // namespace lockstep::comm
