#include "engine/processes/worker_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>

#include "base/error.h"
#include "base/os/fd.h"
#include "base/os/file.h"
#include "base/os/io.h"

namespace lockstep::engine {
namespace {

class SpawnSettings {
 public:
  explicit SpawnSettings(int input) {
    ::posix_spawn_file_actions_init(&files);
    ::posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
    // Standard output carries the host's results, and its other descriptors are none of ours.
    ::posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    ::posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);

    // In a session of its own, a worker doesn't get the terminal's Ctrl-C: the host decides on
    // that.
    ::posix_spawnattr_init(&attributes);
    ::posix_spawnattr_setflags(&attributes,
                               POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    sigset_t signals;
    ::sigemptyset(&signals);
    ::posix_spawnattr_setsigmask(&attributes, &signals);
    ::sigfillset(&signals);
    ::posix_spawnattr_setsigdefault(&attributes, &signals);
  }
  SpawnSettings(const SpawnSettings&) = delete;
  SpawnSettings& operator=(const SpawnSettings&) = delete;
  ~SpawnSettings() {
    ::posix_spawnattr_destroy(&attributes);
    ::posix_spawn_file_actions_destroy(&files);
  }

  posix_spawn_file_actions_t files{};
  posix_spawnattr_t attributes{};
};

pid_t spawn_worker(int rank, std::string_view assignment) {
  const Fd input(::memfd_create("lockstep-assignment", MFD_CLOEXEC));
  if (!input) fail_errno<EngineError>("cannot start rank {}", rank);
  write_all(input.get(), assignment, "a worker's assignment");
  ::lseek(input.get(), 0, SEEK_SET);

  std::string program = install_prefix() / LOCKSTEP_WORKER_PATH;
  std::string rank_argument = fmt::format("--rank={}", rank);  // Only for people who run ps.
  std::string parent_argument = fmt::format("--parent={}", ::getpid());
  char* const arguments[] = {program.data(), rank_argument.data(), parent_argument.data(), nullptr};
  const SpawnSettings settings(input.get());
  pid_t pid = 0;
  errno = ::posix_spawn(&pid, program.c_str(), &settings.files, &settings.attributes, arguments,
                        environ);
  if (errno != 0) fail_errno<EngineError>("cannot start rank {} from {}", rank, program);
  return pid;
}

std::optional<std::string> describe_death(const siginfo_t& end) {
  if (end.si_code != CLD_EXITED) {
    const char* name = ::sigabbrev_np(end.si_status);
    return name != nullptr ? fmt::format("died of SIG{}", name)
                           : fmt::format("died of signal {}", end.si_status);
  }
  if (end.si_status == 0 || end.si_status == kWorkerGaveUp) return std::nullopt;
  return fmt::format("exited with status {}", end.si_status);
}

}  // namespace

WorkerProcess::WorkerProcess(int rank, std::string_view assignment, DeathCallback on_death)
    : rank_(rank),
      pid_(spawn_worker(rank, assignment)),
      watcher_([this, callback = std::move(on_death)] { watch(callback); }) {}

WorkerProcess::~WorkerProcess() {
  const std::lock_guard lock(mutex_);
  if (!has_ended_) ::kill(pid_, SIGKILL);
}

std::optional<std::string> WorkerProcess::wait_until(Deadline deadline) {
  std::unique_lock lock(mutex_);
  ended_.wait_until(lock, deadline, [&] { return has_ended_; });
  return cause_of_death_;
}

void WorkerProcess::watch(const DeathCallback& on_death) {
  // It is reaped only under the lock, so the destructor never signals a pid that has been reused.
  siginfo_t end{};
  int result = 0;
  do {
    result = ::waitid(P_PID, pid_, &end, WEXITED | WNOWAIT);
  } while (result != 0 && errno == EINTR);

  // A host that ignores SIGCHLD leaves us no status; the peers then notice the closed sockets.
  std::optional<std::string> cause = result == 0 ? describe_death(end) : std::nullopt;
  if (cause) cause = fmt::format("rank {} (pid {}) {}", rank_, pid_, *cause);
  {
    const std::lock_guard lock(mutex_);
    if (result == 0) ::waitpid(pid_, nullptr, WNOHANG);
    has_ended_ = true;
    cause_of_death_ = cause;
    ended_.notify_all();
  }
  if (cause) on_death(*cause);
}

}  // namespace lockstep::engine
