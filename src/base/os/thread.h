#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

namespace lockstep {

/// Starts a thread that leaves the process's signals to the host program's own threads.
template <typename Body>
std::thread start_thread(const char* name, Body body) {
  struct BlockedSignals {
    BlockedSignals() {
      sigset_t all;
      ::sigfillset(&all);
      ::pthread_sigmask(SIG_SETMASK, &all, &saved);
    }
    ~BlockedSignals() { ::pthread_sigmask(SIG_SETMASK, &saved, nullptr); }
    sigset_t saved{};
  } const blocked;
  return std::thread([name, body = std::move(body)] {
    ::pthread_setname_np(::pthread_self(), name);
    body();
  });
}

}  // namespace lockstep
