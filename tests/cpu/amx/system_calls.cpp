// The two functions of libc that the emulator stands in for.

#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdarg>

#include "cpu/amx/emulator.h"

namespace {

template <typename Function>
Function* libc_function(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

// Linux looks at the signal stacks of all threads, and this only at the caller's.
long grant_tile_data() {
  constexpr size_t kSignalFrameBytes = 11952;  // AT_MINSIGSTKSZ with AMX
  stack_t stack{};
  ::sigaltstack(nullptr, &stack);
  if ((stack.ss_flags & SS_DISABLE) == 0 && stack.ss_size < kSignalFrameBytes) {
    errno = ENOSPC;
    return -1;
  }
  lockstep::amx_emulator::permit();
  return 0;
}

}  // namespace

// Like libc's own, it passes on six arguments however many there are.
extern "C" [[gnu::visibility("default"), gnu::no_sanitize_address]] long syscall(long number,
                                                                                 ...) noexcept {
  static auto* const real = libc_function<long(long, ...)>("syscall");
  long words[6];
  va_list list;
  va_start(list, number);
  for (long& word : words) word = va_arg(list, long);
  va_end(list);
  const long result = real(number, words[0], words[1], words[2], words[3], words[4], words[5]);
  const bool asks_for_tile_data = number == SYS_arch_prctl && words[0] == 0x1023 && words[1] == 18;
  return asks_for_tile_data && result != 0 && errno != ENOSPC ? grant_tile_data() : result;
}

// The engine's threads block all signals, and a SIGILL that is blocked ends the process.
extern "C" [[gnu::visibility("default")]] int pthread_sigmask(int how, const sigset_t* set,
                                                              sigset_t* old) noexcept {
  static auto* const real = libc_function<int(int, const sigset_t*, sigset_t*)>("pthread_sigmask");
  if (set == nullptr) return real(how, set, old);
  sigset_t others = *set;
  ::sigdelset(&others, SIGILL);
  return real(how, &others, old);
}
