#include "base/os/python_process.h"

#include <spawn.h>
#include <sys/wait.h>

#include <csignal>

#include "base/env.h"
#include "base/error.h"

namespace lockstep {
namespace {

constexpr const char* kInterpreterVariable = "LOCKSTEP_PYTHON";

}  // namespace

bool PythonProcess::is_possible() { return env(kInterpreterVariable).has_value(); }

PythonProcess::PythonProcess(const std::vector<std::string>& words, const Streams& streams) {
  const std::string python = env(kInterpreterVariable).value_or("");
  // With -P, no file of the working directory can stand in for a module.
  std::vector<const char*> arguments = {python.c_str(), "-P", "-m"};
  for (const std::string& word : words) arguments.push_back(word.c_str());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t files{};
  ::posix_spawn_file_actions_init(&files);
  ::posix_spawn_file_actions_adddup2(&files, streams.input, STDIN_FILENO);
  ::posix_spawn_file_actions_adddup2(&files, streams.output, STDOUT_FILENO);
  ::posix_spawn_file_actions_adddup2(&files, streams.errors, STDERR_FILENO);
  // A server's connection that it inherited would stay open when the server closes it.
  ::posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
  // In a session of its own, it doesn't get the terminal's Ctrl-C.
  posix_spawnattr_t attributes{};
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  const int code = ::posix_spawn(&pid_, python.c_str(), &files, &attributes,
                                 const_cast<char* const*>(arguments.data()), environ);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&files);
  errno = code;
  if (code != 0) fail_errno<InvalidArgument>("cannot start {}", python);
}

PythonProcess::~PythonProcess() {
  if (status_) return;
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

std::optional<int> PythonProcess::status() {
  int status = 0;
  if (!status_ && ::waitpid(pid_, &status, WNOHANG) != 0) status_ = status;
  return status_;
}

}  // namespace lockstep
