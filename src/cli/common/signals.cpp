#include "cli/common/signals.h"

#include <fmt/core.h>
#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "base/deadline.h"
#include "base/os/outlet.h"
#include "cli/common/exit_status.h"

namespace lockstep::cli {
namespace {

constexpr unsigned kGraceSeconds = 1;

std::atomic<bool> deferring = false;
std::atomic<int> pending_status = 0;
sem_t terminated;  // Of the ways to wake a thread, this one is open to a signal handler.

void on_interrupt(int signal) {
  const int earlier = pending_status.exchange(128 + signal);
  if (!deferring || earlier != 0) ::_exit(pending_status);
  std::signal(SIGALRM, [](int) { ::_exit(pending_status); });
  ::alarm(kGraceSeconds);
}

void on_termination(int signal) {
  if (pending_status.exchange(128 + signal) != 0) ::_exit(pending_status);
  ::sem_post(&terminated);
}

}  // namespace

void install_signal_handlers() {
  std::signal(SIGINT, on_interrupt);
  std::signal(SIGTERM, on_interrupt);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

void defer_interrupts() { deferring = true; }

void defer_termination(double seconds) {
  ::sem_init(&terminated, /*pshared=*/0, 0);
  std::signal(SIGTERM, on_termination);
  std::thread([seconds] {
    while (::sem_wait(&terminated) != 0) {
    }
    fail_after(seconds, fmt::format("a rank or a control call is still busy {} s after SIGTERM, "
                                    "and was not waited for (--drain-timeout)",
                                    seconds));
  }).detach();
}

void fail_after(double seconds, std::string cause) {
  std::thread([seconds, line = "lockstep: error: " + std::move(cause) + '\n'] {
    std::this_thread::sleep_for(to_clock(std::chrono::duration<double>(seconds)));
    print_to_standard_error(line);
    ::_exit(kExitFailed);
  }).detach();
}

int interrupt_status() { return pending_status; }

}  // namespace lockstep::cli
