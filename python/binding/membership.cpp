#include "binding/membership.h"

#include <fmt/core.h>

#include <cerrno>

#include "base/os/futex.h"

namespace lockstep::python {
namespace {

// The handler may run on any thread, even as its scope ends, so it touches nothing but these.
struct sigaction pythons_handler;
std::atomic<Membership*> waiting = nullptr;
std::atomic<Membership*> interrupted = nullptr;
std::atomic<uint32_t> bell = 0;

void ring() {
  ++bell;
  futex_wake_all(bell);
}

void on_interrupt(int signal) {
  const int saved_errno = errno;
  pythons_handler.sa_handler(signal);
  interrupted = waiting.load();
  ring();
  errno = saved_errno;
}

// A program with its own handler may well want to go on.
bool sigint_raises() {
  static const nb::handle signal = nb::module_::import_("_signal").release();
  return signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
}

bool is_plain_function(const struct sigaction& action) {
  return (action.sa_flags & SA_SIGINFO) == 0 && action.sa_handler != SIG_DFL &&
         action.sa_handler != SIG_IGN && action.sa_handler != on_interrupt;
}

}  // namespace

Owned<Membership> Membership::join(const comm::WorldOptions& options) {
  Owned<Membership> membership(std::make_shared<Membership>(options));
  close_at_exit(membership.shared(), [](void* self) { static_cast<Membership*>(self)->close(); });
  membership->wait([&] { membership->world().connect(); });
  return membership;
}

Membership::Membership(const comm::WorldOptions& options)
    : world_(options, comm::World::Deferred{}), relay_([this] { stand_by(); }) {}

void Membership::close() {
  std::call_once(closing_, [this] {
    is_closed_ = true;
    ring();
    relay_.join();
    world_.close();
  });
}

void Membership::stand_by() {
  for (uint32_t rings = bell; !is_closed_; rings = bell) {
    if (Membership* self = this; interrupted.compare_exchange_strong(self, nullptr)) interrupt();
    futex_wait(bell, rings);
  }
}

void Membership::interrupt() {
  world_.fail(fmt::format("{} was interrupted", world_.describe(world_.rank())));
}

Membership::InterruptScope::InterruptScope(Membership* membership) {
  if (!on_main_thread() || !sigint_raises()) return;
  struct sigaction action{};
  ::sigaction(SIGINT, nullptr, &action);
  if (!is_plain_function(action)) return;
  pythons_handler = action;
  action.sa_handler = on_interrupt;
  interrupted = nullptr;
  waiting = membership;
  ::sigaction(SIGINT, &action, nullptr);
  is_armed_ = true;
  if (PyErr_CheckSignals() != 0) {  // One that came just before.
    disarm();
    throw nb::python_error();
  }
}

void Membership::InterruptScope::disarm() {
  if (!is_armed_) return;
  ::sigaction(SIGINT, &pythons_handler, nullptr);
  waiting = nullptr;
}

}  // namespace lockstep::python
