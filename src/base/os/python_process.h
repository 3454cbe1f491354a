#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <optional>
#include <string>
#include <vector>

namespace lockstep {

/// A module of the Python package that runs as a child of this process, for what only Python has a
/// library. The package's command passes its interpreter on to this program, in LOCKSTEP_PYTHON.
class PythonProcess {
 public:
  struct Streams {
    int input = STDIN_FILENO;
    int output = STDOUT_FILENO;
    int errors = STDERR_FILENO;
  };

  static bool is_possible();

  /// The first word is the module's name. Throws InvalidArgument.
  PythonProcess(const std::vector<std::string>& words, const Streams& streams);
  PythonProcess(const PythonProcess&) = delete;
  PythonProcess& operator=(const PythonProcess&) = delete;
  /// Kills it if it still runs.
  ~PythonProcess();

  /// As waitpid() gives it, once the process has ended. It does not wait.
  std::optional<int> status();

 private:
  pid_t pid_ = 0;
  std::optional<int> status_;
};

}  // namespace lockstep
