#include <fcntl.h>
#include <unistd.h>

#include <exception>
#include <new>

#include "base/os/outlet.h"
#include "cli/batch/generate.h"
#include "cli/bench/bench.h"
#include "cli/common/exit_status.h"
#include "cli/common/signals.h"
#include "cli/info.h"
#include "cli/serve.h"
#include "lockstep/error.h"

namespace {

void add_commands(lockstep::cli::Command program) {
  using namespace lockstep::cli;
  add_generate(program);
  add_serve(program);
  const Command bench = program.add_group("bench", "Measure speed");
  add_bench_comm(bench);
  add_bench_engine(bench);
  add_info(program);
}

// If the caller has closed standard error, say, the output file could get its number, and the log
// with it. Opened for reading, so that writing results to a closed standard output still fails.
void occupy_standard_descriptors() {
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (::fcntl(fd, F_GETFD) < 0) ::open("/dev/null", O_RDONLY);
  }
}

// Not through the log, which can be switched off.
int report(const char* cause, int status) {
  lockstep::print_to_standard_error(std::string("lockstep: error: ") + cause + '\n');
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  using namespace lockstep;
  occupy_standard_descriptors();
  cli::install_signal_handlers();
  try {
    return cli::Command::run(argc, argv, add_commands);
  } catch (const InvalidArgument& error) {
    return report(error.what(), cli::kExitBadInput);
  } catch (const ModelError& error) {
    return report(error.what(), cli::kExitBadInput);
  } catch (const std::bad_alloc&) {
    return report("out of memory", cli::kExitFailed);
  } catch (const std::exception& error) {
    return report(error.what(), cli::kExitFailed);
  }
}
