#include "cli/signals.h"

#include <unistd.h>

#include <atomic>
#include <csignal>

namespace lockstep::cli {
namespace {

constexpr unsigned kGraceSeconds = 1;

std::atomic<bool> deferring = false;
std::atomic<int> pending_status = 0;

void on_interrupt(int signal) {
  const int earlier = pending_status.exchange(128 + signal);
  if (!deferring || earlier != 0) ::_exit(pending_status);
  std::signal(SIGALRM, [](int) { ::_exit(pending_status); });
  ::alarm(kGraceSeconds);
}

void on_termination(int signal) {
  if (pending_status.exchange(128 + signal) != 0) ::_exit(pending_status);
}

}  // namespace

void install_signal_handlers() {
  std::signal(SIGINT, on_interrupt);
  std::signal(SIGTERM, on_interrupt);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

void defer_interrupts() { deferring = true; }

void defer_termination() { std::signal(SIGTERM, on_termination); }

int interrupt_status() { return pending_status; }

}  // namespace lockstep::cli
