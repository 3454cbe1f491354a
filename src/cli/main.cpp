#include <cstdio>
#include <exception>
#include <new>

#include "cli/commands.h"
#include "cli/signals.h"
#include "lockstep/error.h"

namespace {

// Not through the log, which can be switched off.
int report(const char* cause, int status) {
  std::fprintf(stderr, "lockstep: error: %s\n", cause);
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  using namespace lockstep;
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
