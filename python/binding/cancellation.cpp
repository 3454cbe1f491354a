#include "binding/cancellation.h"

#include <memory>

#include "lockstep/error.h"

namespace lockstep::python {
namespace {

thread_local Cancellation* this_threads = nullptr;

}  // namespace

Cancellation::Hook::Hook(std::function<void()> end_wait) {
  if (this_threads == nullptr) return;
  const std::lock_guard lock(this_threads->mutex_);
  if (this_threads->is_cancelled_) end_wait();
  this_threads->end_wait_ = std::move(end_wait);
}

Cancellation::Hook::~Hook() {
  if (this_threads == nullptr) return;
  const std::lock_guard lock(this_threads->mutex_);
  this_threads->end_wait_ = nullptr;
}

void Cancellation::poll() {
  if (this_threads == nullptr) return;
  const std::lock_guard lock(this_threads->mutex_);
  if (this_threads->is_cancelled_) throw Error("the call was cancelled");
}

void Cancellation::run(const std::function<void()>& call) {
  this_threads = this;
  const std::unique_ptr<Cancellation, void (*)(Cancellation*)> reset(
      this, [](Cancellation* /*self*/) { this_threads = nullptr; });
  call();
}

void Cancellation::cancel() {
  const std::lock_guard lock(mutex_);
  is_cancelled_ = true;
  if (end_wait_) end_wait_();
}

}  // namespace lockstep::python
