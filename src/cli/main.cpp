#include <fcntl.h>
#include <unistd.h>

#include <exception>
#include <new>

#include "base/os/outlet.h"
#include "cli/common/commands.h"
#include "cli/common/signals.h"
#include "lockstep/error.h"

namespace {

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
    return cli::parse_arguments(argc, argv)();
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
