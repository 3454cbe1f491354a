#pragma once

#include "base/error.h"
#include "binding/binding.h"
#include "lockstep/engine.h"

// What the files that bind the methods of Engine share.
namespace lockstep::python {

using OwnedEngine = Owned<Engine>;

inline void refuse_in_logits_processor() {
  if (in_logits_processor()) fail<InvalidArgument>("a logits processor must not call the engine");
}

/// Calls a method without the GIL, since it may wait for one of the engine's locks.
template <typename Method, typename... Args>
auto call(const OwnedEngine& engine, Method method, const Args&... args) {
  refuse_in_logits_processor();
  return without_gil([&] { return std::invoke(method, *engine, args...); });
}

inline ControlOptions control(RunningRequests running) { return {running, poll_signals}; }

void bind_event_loop(nb::module_& module, nb::class_<OwnedEngine>& engine);
void bind_weights(nb::module_& module, nb::class_<OwnedEngine>& engine);

}  // namespace lockstep::python
