#include "comm/control/peer_process.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <cstdint>
#include <cstring>
#include <fstream>

#include "base/error.h"

namespace lockstep::comm {

PeerProcess::PeerProcess(const Fd& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length);
  // The pid is 0 if the peer is on another host or in a pid namespace that we cannot see.
  if (peer.pid <= 0 || peer.pid == ::getpid()) return;
  pid_ = peer.pid;
  pidfd_.reset(static_cast<int>(::syscall(SYS_pidfd_open, pid_, 0)));
}

std::optional<std::string> PeerProcess::fate() const {
  if (!pidfd_) return std::nullopt;
  // A dying process closes its sockets a moment before it has ended.
  pollfd ended{fd(), POLLIN, 0};
  const bool has_ended = ::poll(&ended, 1, /*timeout=*/50) > 0;
  std::optional<int> status = status_before_reaping();
  if (!status) status = status_after_reaping();
  if (!status || (*status == 0 && !has_ended)) return std::nullopt;
  if (!WIFSIGNALED(*status)) return fmt::format("exited with status {}", WEXITSTATUS(*status));
  const char* name = ::sigabbrev_np(WTERMSIG(*status));
  if (name == nullptr) return fmt::format("died of signal {}", WTERMSIG(*status));
  return fmt::format("died of SIG{}", name);
}

std::optional<int> PeerProcess::status_before_reaping() const {
  std::string stat;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid_)), stat);
  if (stat.empty()) return std::nullopt;
  return std::atoi(stat.c_str() + stat.rfind(' '));  // The last field is exit_code.
}

// PIDFD_GET_INFO with PIDFD_INFO_EXIT, which Linux has from 6.15 on and older headers lack.
std::optional<int> PeerProcess::status_after_reaping() const {
  constexpr uint64_t kWantExit = 1 << 3;
  struct {
    uint64_t mask = kWantExit;
    char unused[52] = {};
    int32_t exit_code = 0;
  } info;
  if (::ioctl(fd(), _IOWR(0xFF, 11, info), &info) != 0) return std::nullopt;
  if ((info.mask & kWantExit) == 0) return std::nullopt;
  return info.exit_code;
}

}  // namespace lockstep::comm
