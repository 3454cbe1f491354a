#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>

// How C++ objects with threads of their own get along with the interpreter: its lock, its signals,
// its forks and its exit.
namespace lockstep::python {

namespace nb = nanobind;

/// How often a wait looks for signals.
inline constexpr std::chrono::milliseconds kPollInterval{50};

/// Called once, on import.
void watch_interpreter();
/// Python's exit handlers run last to first. This puts ours before those that modules have
/// registered so far, such as Ray's, which ends the actors that an engine runs in.
void close_first_at_exit();

/// Python runs signal handlers on this thread alone.
bool on_main_thread();
/// For a thread without the GIL: runs pending signal handlers, and throws what they raise. It also
/// throws if the thread's call has been cancelled.
void poll_signals();

void run_without_gil(const std::function<void()>& action);

template <typename Action>
auto without_gil(const Action& action) {
  if constexpr (std::is_void_v<decltype(action())>) {
    run_without_gil(std::cref(action));
  } else {
    std::optional<decltype(action())> result;
    run_without_gil([&] { result.emplace(action()); });
    return std::move(*result);
  }
}

/// For what cannot be cancelled: runs it on another thread, and leaves that behind if a signal
/// handler raises. So `action` must own all that it uses.
void run_abandonable(std::function<void()> action);

template <typename Action>
auto abandonable(Action action) {
  const auto result = std::make_shared<std::optional<decltype(action())>>();
  run_abandonable([result, action = std::move(action)] { result->emplace(action()); });
  return std::move(**result);
}

/// A reference that threads without the GIL may copy and drop. get() is the PyObject.
std::shared_ptr<void> share(nb::object object);

inline nb::handle unshare(void* object) { return static_cast<PyObject*>(object); }

/// Calls `close` without the GIL when the interpreter exits, if the object still exists.
void close_at_exit(std::weak_ptr<void> object, void (*close)(void*));

/// Rises in the child with each fork().
int fork_count();
[[noreturn]] void fail_in_forked_child();

/// Holds an object that has threads or peers. It is destroyed without the GIL. A forked child has
/// none of its threads but shares its sockets, so there it can be neither used nor destroyed.
template <typename T>
class Owned {
 public:
  explicit Owned(std::shared_ptr<T> object) : object_(std::move(object)) {}
  Owned(const Owned&) = default;
  Owned(Owned&&) noexcept = default;
  ~Owned() {
    if (!object_) return;
    if (is_inherited()) {
      std::construct_at(&object_);  // Forgets it.
    } else {
      without_gil([&] { object_.reset(); });
    }
  }

  bool is_inherited() const { return forks_ != fork_count(); }
  const std::shared_ptr<T>& shared() const {
    if (is_inherited()) fail_in_forked_child();
    return object_;
  }
  T& operator*() const { return *shared(); }
  T* operator->() const { return shared().get(); }

 private:
  std::shared_ptr<T> object_;
  int forks_ = fork_count();
};

}  // namespace lockstep::python
