#include "comm/watchdog.h"

#include <c10/core/DeviceGuard.h>

#include <condition_variable>
#include <mutex>
#include <thread>

namespace lockstep::aten {

using namespace std::chrono_literals;

class Watchdog::State {
 public:
  explicit State(std::chrono::duration<double> timeout) : timeout_(timeout) {}

  // It outlasts the library's own wait for a stopped rank, which ends with that rank's name.
  void await_connection() {
    std::unique_lock lock(mutex_);
    if (is_connected_) return;
    const std::chrono::duration<double> patience = std::min(1.25 * timeout_, kLongestWait);
    if (!changed_.wait_for(lock, patience, [&] { return is_connected_ || failure_; }))
      failure_ = c10::str("the members have not connected within ", timeout_.count(), " s");
    if (failure_) throw CommError(*failure_);
  }

  bool may_be_stuck() {
    const std::lock_guard lock(mutex_);
    return !is_connected_ || (device.is_cpu() && failure_);
  }

  // A device runs its calls in order, so the latest stands for those before it.
  void hand_over(Work work) {
    std::unique_lock lock(mutex_);
    latest_ = std::move(work);
    if (!std::exchange(is_busy_, true)) changed_.notify_all();
    if (device.is_cpu()) changed_.wait(lock, [&] { return !is_busy_ || failure_; });
  }

  void fail(const std::string& cause) {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = cause;
    changed_.notify_all();
  }

  std::optional<std::string> failure() {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

  void close() {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
    changed_.notify_all();
  }

  // The thread's work. The group stays until its owner has closed it.
  void watch(const Connect& connect) {
    attempt([&] {
      adopt(connect());
      const c10::DeviceGuard current(device);
      while (const Work work = next()) device.is_cpu() ? void(work->wait()) : poll(*work);
      if (!failure()) group.backend->shutdown();
    });
    if (failure()) attempt(group.abort);
    {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return is_closed_; });
    }
    latest_.reset();
    group = {};
  }

  // For others once they have awaited the connection.
  ProcessGroup group;
  at::Device device = at::kCPU;

 private:
  static constexpr std::chrono::duration<double> kLongestWait{1e9};  // Clocks overflow.

  void adopt(ProcessGroup connected) {
    const std::lock_guard lock(mutex_);
    group = std::move(connected);
    device = group.device;
    is_connected_ = true;
    changed_.notify_all();
  }

  void attempt(const std::function<void()>& action) {
    try {
      action();
    } catch (const c10::Error& error) {
      fail(error.what_without_backtrace());
    } catch (const std::exception& error) {
      fail(error.what());
    }
  }

  // Null once the group has failed, or is closed and idle.
  Work next() {
    std::unique_lock lock(mutex_);
    is_busy_ = bool(latest_);
    changed_.notify_all();
    changed_.wait(lock, [&] { return latest_ || failure_ || is_closed_; });
    return failure_ ? Work() : std::move(latest_);
  }

  void poll(c10d::Work& work) {
    const auto deadline = std::chrono::steady_clock::now() + timeout_;
    while (true) {
      {
        std::unique_lock lock(mutex_);
        if (changed_.wait_for(lock, 20ms, [&] { return failure_.has_value(); })) return;
      }
      if (work.isCompleted()) return;
      if (std::chrono::steady_clock::now() > deadline)
        return fail(c10::str("a call has not ended within ", timeout_.count(), " s"));
    }
  }

  std::chrono::duration<double> timeout_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Work latest_;
  bool is_connected_ = false;
  bool is_busy_ = false;
  bool is_closed_ = false;
  std::optional<std::string> failure_;
};

Watchdog::Watchdog(Connect connect, std::chrono::duration<double> timeout)
    : state_(std::make_shared<State>(timeout)) {
  std::packaged_task<void()> watch(
      [state = state_, connect = std::move(connect)] { state->watch(connect); });
  ended_ = watch.get_future();
  std::thread(std::move(watch)).detach();
}

Watchdog::~Watchdog() {
  const bool may_be_stuck = state_->may_be_stuck();
  state_->close();
  ended_.wait_for(may_be_stuck ? 200ms : 10'000ms);
}

const at::Device& Watchdog::device() const {
  state_->await_connection();
  return state_->device;
}

void Watchdog::run(const std::function<Work(c10d::Backend&)>& start) {
  check();
  Work work = start(*state_->group.backend);
  if (!device().is_cpu()) work->wait();
  state_->hand_over(std::move(work));
  check();
}

void Watchdog::check() const {
  state_->await_connection();
  if (state_->group.has_failed()) state_->fail("the communicator has failed");
  if (const std::optional<std::string> cause = state_->failure()) throw CommError(*cause);
}

void Watchdog::abort() noexcept { state_->fail("the call was aborted"); }

}  // namespace lockstep::aten
