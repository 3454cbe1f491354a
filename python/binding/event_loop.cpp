// What an event loop needs in order to use an engine without waiting for it.

#include <sys/eventfd.h>

#include "base/mailbox.h"
#include "base/os/fd.h"
#include "binding/cancellation.h"
#include "binding/engine.h"

namespace lockstep::python {
namespace {

/// Gathers the outputs of many requests. Its descriptor is readable while it holds any.
class Inbox {
 public:
  /// An output, and the key that its request was submitted with.
  using Arrival = std::pair<int64_t, RequestOutput>;

  Inbox() {
    if (!shared_->bell) fail_errno("cannot make an eventfd");
  }

  int fileno() const { return shared_->bell.get(); }

  RequestId submit(const OwnedEngine& engine, Request request, int64_t key) const {
    refuse_in_logits_processor();
    const auto deliver = [key, shared = shared_](RequestOutput output) {
      shared->arrivals.push({key, std::move(output)});
      if (!shared->has_rung.exchange(true)) ::eventfd_write(shared->bell.get(), 1);
    };
    return without_gil([&] { return engine->submit(std::move(request), deliver); });
  }

  std::vector<Arrival> take() const {
    eventfd_t ignored = 0;
    ::eventfd_read(fileno(), &ignored);
    shared_->has_rung = false;
    std::vector<Arrival> all;
    while (std::optional<Arrival> next = shared_->arrivals.try_pop())
      all.push_back(std::move(*next));
    return all;
  }

 private:
  struct Shared {
    Mailbox<Arrival> arrivals;
    Fd bell{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    std::atomic<bool> has_rung = false;
  };

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace

void bind_event_loop(nb::module_& module, nb::class_<OwnedEngine>& engine) {
  nb::class_<Inbox>(module, "Inbox")
      .def(nb::init<>())
      .def("fileno", &Inbox::fileno)
      .def("submit", &Inbox::submit, "engine"_a, "request"_a, "key"_a)
      .def("take", &Inbox::take);
  nb::class_<Cancellation>(module, "Cancellation")
      .def(nb::init<>())
      .def(
          "run",
          [](Cancellation& self, const nb::typed<nb::callable, nb::any()>& function) {
            nb::object result;
            self.run([&] { result = function(); });
            return nb::borrow<nb::any>(result);
          },
          "function"_a)
      .def("cancel", [](Cancellation& self) { without_gil([&] { self.cancel(); }); });

  // These take the engine's lock only for a moment, and no thread that holds it wants the GIL.
  using Self = const OwnedEngine&;
  engine.def("abort", [](Self self, RequestId id) { self->abort(id); }, "id"_a);
  engine.def("take_seed_index", [](Self self) { return self->take_seed_index(); });
  engine.def("check_health", [](Self self) { self->check_health(); });
  engine.def("is_paused", [](Self self) { return self->is_paused(); });

  engine.def(
      "pause",
      [](Self self, RunningRequests running) { call(self, &Engine::pause, control(running)); },
      "running"_a);
  engine.def("resume", [](Self self) { call(self, &Engine::resume); });
}

}  // namespace lockstep::python
