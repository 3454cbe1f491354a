#include "binding/interpreter.h"

#include <cxxabi.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <ranges>
#include <thread>
#include <utility>
#include <vector>

#include "binding/cancellation.h"
#include "lockstep/error.h"

namespace lockstep::python {
namespace {

struct Closer {
  std::weak_ptr<void> object;
  void (*close)(void*);
};

/// A reference that waits for a thread with the GIL to drop it.
struct Orphan {
  PyObject* object;
  Orphan* next;
};

// The GIL guards these three.
int forks = 0;
unsigned long main_thread = 0;
std::vector<Closer> closers;

std::atomic<Orphan*> orphans = nullptr;  // No mutex, which a fork could inherit locked.
std::atomic<bool> is_exiting = false;
std::atomic<int> abandonable_threads = 0;

int drop_orphans(void* /*unused*/ = nullptr) {
  for (Orphan* next = orphans.exchange(nullptr); next != nullptr;) {
    const std::unique_ptr<Orphan> orphan(next);
    next = orphan->next;
    Py_DECREF(orphan->object);
  }
  return 0;
}

// An engine's thread must not do this itself: it may hold a lock, and the object may hold the last
// reference to that engine.
void drop_later(PyObject* object) {
  auto* orphan = new Orphan{object, nullptr};
  Orphan* head = orphans;
  do {
    orphan->next = head;
  } while (!orphans.compare_exchange_weak(head, orphan));
  if (head == nullptr && !is_exiting) Py_AddPendingCall(drop_orphans, nullptr);
}

// Python before 3.14 ends a daemon thread that asks for the GIL during the exit by unwinding its
// stack, which would abort the process. Later versions let the thread sleep, and so do we.
void take_gil(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (const abi::__forced_unwind&) {
    while (true) ::pause();
  }
}

// Static objects must not be destroyed under a thread that still uses them.
void skip_destructors(int status, void* /*unused*/) {
  if (abandonable_threads == 0) return;
  std::fflush(nullptr);
  ::_exit(status);
}

void close_all() {
  is_exiting = true;
  ::on_exit(skip_destructors, nullptr);
  const std::vector<Closer> remaining = std::exchange(closers, {});
  without_gil([&] {
    for (const Closer& closer : std::views::reverse(remaining)) {
      if (const std::shared_ptr<void> object = closer.object.lock()) closer.close(object.get());
    }
  });
}

void forget_parent() {
  ++forks;
  main_thread = PyThread_get_thread_ident();
  closers.clear();
  abandonable_threads = 0;
}

}  // namespace

void watch_interpreter() {
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  ::pthread_atfork(nullptr, nullptr, forget_parent);
  close_first_at_exit();
}

void close_first_at_exit() {
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(close_all));
}

bool on_main_thread() { return PyThread_get_thread_ident() == main_thread; }

void poll_signals() {
  Cancellation::poll();
  if (!on_main_thread()) return;
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void run_without_gil(const std::function<void()>& action) {
  std::exception_ptr error;
  PyThreadState* const state = PyEval_SaveThread();
  try {
    action();
  } catch (...) {
    error = std::current_exception();
  }
  take_gil(state);
  drop_orphans();
  if (error) std::rethrow_exception(error);
}

void run_abandonable(std::function<void()> action) {
  std::promise<void> promise;
  std::future<void> outcome = promise.get_future();
  ++abandonable_threads;
  std::thread thread([action = std::move(action), promise = std::move(promise)]() mutable {
    try {
      action();
      promise.set_value();
    } catch (...) {
      promise.set_exception(std::current_exception());
    }
    action = nullptr;  // With it goes a result that nobody waits for.
    --abandonable_threads;
  });
  without_gil([&] {
    try {
      while (outcome.wait_for(kPollInterval) != std::future_status::ready) poll_signals();
    } catch (...) {
      thread.detach();
      throw;
    }
    thread.join();
  });
  outcome.get();
}

std::shared_ptr<void> share(nb::object object) { return {object.release().ptr(), drop_later}; }

void close_at_exit(std::weak_ptr<void> object, void (*close)(void*)) {
  std::erase_if(closers, [](const Closer& closer) { return closer.object.expired(); });
  closers.push_back({std::move(object), close});
}

int fork_count() { return forks; }

void fail_in_forked_child() {
  throw InvalidArgument(
      "this process was forked, and cannot use its parent's engines and groups; make new ones");
}

}  // namespace lockstep::python
