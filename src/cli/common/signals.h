#pragma once

#include <string>

namespace lockstep::cli {

/// Makes SIGINT and SIGTERM end the program at once with status 128 + the signal, whatever it is
/// waiting for; workers notice and follow. A closed pipe or a file size limit becomes a write
/// error.
void install_signal_handlers();

/// From now on the first of those signals only sets interrupt_status(), so that the program can
/// stop in good order. It still ends at a second signal, or if stopping takes a second.
void defer_interrupts();

/// From now on the first SIGTERM only sets interrupt_status(). The program fails if it has not
/// ended this long after it.
void defer_termination(double seconds);

/// Unless the program ends sooner, it fails with this cause, whatever its threads are waiting for.
void fail_after(double seconds, std::string cause);

/// The exit status that a deferred signal asks for, or 0.
int interrupt_status();

}  // namespace lockstep::cli
