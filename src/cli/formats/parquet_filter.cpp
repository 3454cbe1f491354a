#include "cli/formats/parquet_filter.h"

#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>
#include <vector>

#include "base/ascii.h"
#include "base/env.h"
#include "base/error.h"
#include "base/os/io.h"
#include "cli/common/signals.h"
#include "cli/formats/splitter.h"

namespace lockstep::cli {
namespace {

pid_t spawn_filter(const std::string& python, const char* action, int input, int output,
                   int errors) {
  posix_spawn_file_actions_t files{};
  ::posix_spawn_file_actions_init(&files);
  ::posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
  ::posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  ::posix_spawn_file_actions_adddup2(&files, errors, STDERR_FILENO);
  // In a session of its own, it doesn't get the terminal's Ctrl-C.
  posix_spawnattr_t attributes{};
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);

  // With -P, no file of the working directory can stand in for a module.
  const char* module = "lockstep._convert.parquet";
  const char* arguments[] = {python.c_str(), "-P", "-m", module, action, nullptr};
  pid_t pid = 0;
  const int code = ::posix_spawn(&pid, python.c_str(), &files, &attributes,
                                 const_cast<char* const*>(arguments), environ);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&files);
  errno = code;
  if (code != 0) fail_errno<InvalidArgument>("cannot start {}", python);
  return pid;
}

std::string last_line(int fd) {
  std::string text(::lseek(fd, 0, SEEK_END), '\0');
  read_at(fd, 0, std::as_writable_bytes(std::span(text)), "pyarrow's messages");
  const std::string_view lines = trim(text);
  return std::string(lines.substr(lines.rfind('\n') + 1));
}

}  // namespace

bool is_parquet(int fd, const std::filesystem::path& path) {
  std::string head(kParquetSignature.size(), '\0');
  read_at(fd, 0, std::as_writable_bytes(std::span(head)), path);
  return head == kParquetSignature;
}

ParquetFilter::ParquetFilter(const char* action, int input, int output)
    : errors_(::memfd_create("lockstep-parquet", MFD_CLOEXEC)) {
  const std::optional<std::string> python = env("LOCKSTEP_PARQUET_PYTHON");
  if (!python) {
    fail<InvalidArgument>(
        "Parquet needs the Python package's command, since pyarrow reads and writes it: run `pip "
        "install '.[parquet]'` in Lockstep's source, and then `python -m lockstep generate`");
  }
  if (!errors_) fail_errno("cannot start {}", *python);
  pid_ = spawn_filter(*python, action, input, output, errors_.get());
}

ParquetFilter::~ParquetFilter() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

bool ParquetFilter::wait() {
  constexpr int kPauseMilliseconds = 5;
  int status = 0;
  while (::waitpid(pid_, &status, WNOHANG) == 0) {
    if (interrupt_status() != 0) return false;
    ::poll(nullptr, 0, kPauseMilliseconds);
  }
  pid_ = 0;
  if (WIFSIGNALED(status)) fail<InvalidArgument>("pyarrow died of signal {}", WTERMSIG(status));
  if (status != 0) throw InvalidArgument(last_line(errors_.get()));
  return true;
}

}  // namespace lockstep::cli
