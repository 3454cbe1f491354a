// lockstep-worker: one rank of an engine. The engine starts it; nobody else should.

#include <poll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <iterator>
#include <string>
#include <thread>

#include "engine/processes/local_job.h"

namespace {

// Closed sockets cannot be relied on: the children that a trainer forks keep them open. On a kernel
// without pidfd_open, poll() ignores the -1 and its time limit does the job.
[[noreturn]] void exit_with_parent(pid_t parent) {
  pollfd watch{.fd = static_cast<int>(::syscall(SYS_pidfd_open, parent, 0)), .events = POLLIN};
  const int limit_ms = watch.fd < 0 ? 200 : -1;
  while (::getppid() == parent && ::poll(&watch, 1, limit_ms) <= 0) {
  }
  std::_Exit(lockstep::engine::kWorkerGaveUp);
}

}  // namespace

int main(int argc, char** argv) {
  constexpr std::string_view kParentFlag = "--parent=";
  if (argc != 3 || !std::string_view(argv[2]).starts_with(kParentFlag)) {
    std::cerr << "lockstep-worker is started by the Lockstep engine; run lockstep instead\n";
    return 2;
  }
  // A stopped worker could not notice its parent's death, so have the kernel wake it then. The
  // signal also comes when the thread that started us ends, so it must be a harmless one.
  ::prctl(PR_SET_PDEATHSIG, SIGCONT);
  std::thread(exit_with_parent, std::atoi(argv[2] + kParentFlag.size())).detach();
  const std::string assignment(std::istreambuf_iterator<char>(std::cin), {});
  return lockstep::engine::run_worker(assignment);
}
