#include "peers/watchdog.h"

#include <condition_variable>
#include <sstream>
#include <thread>

namespace lockstep::gpu {

// Shared with the thread, which is left behind if it is stuck.
class Watchdog::State {
 public:
  State(std::shared_ptr<Stream> stream, std::unique_ptr<Link> link, BackendRequest request)
      : stream_(std::move(stream)), link_(std::move(link)), request_(std::move(request)) {}

  Link& link() const { return *link_; }

  void fail(const std::string& cause) {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = cause;
    changed_.notify_all();
  }

  void close() {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
    changed_.notify_all();
  }

  std::optional<std::string> failure() const {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

  void watch() {
    while (rest()) {
      try {
        look();
      } catch (const std::exception& error) {
        fail(error.what());
      }
    }
    if (failure()) link_->abort();
    // The link's end may block too.
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return is_closed_; });
    lock.unlock();
    link_.reset();
  }

 private:
  static std::string waiting_key(int member) { return "waiting/" + std::to_string(member); }

  // Returns whether to go on.
  bool rest() {
    std::unique_lock lock(mutex_);
    return !changed_.wait_for(lock, std::chrono::milliseconds(20),
                              [this] { return is_closed_ || failure_; });
  }

  // A device cannot tell whom it waits for. So a member that has waited long says so in the store,
  // and at the deadline the others are to blame.
  void look() {
    if (const auto cause = link_->failure()) return fail(*cause);
    const auto waited = stream_->blocked_for();
    const bool waits_long = waited > request_.timeout / 4;
    if (waits_long && !has_said_so_) request_.store->set(waiting_key(request_.rank), "");
    if (!waits_long && has_said_so_) request_.store->remove(waiting_key(request_.rank));
    has_said_so_ = waits_long;
    if (waited > request_.timeout) fail(blame());
  }

  std::string blame() const {
    std::string absent;
    for (int member = 0; member < request_.size; ++member) {
      if (!request_.store->contains(waiting_key(member)))
        absent += (absent.empty() ? "member " : " and member ") + std::to_string(member);
    }
    std::ostringstream text;
    text << (absent.empty() ? "all members wait for their devices, and none has finished"
                            : absent + " did not come")
         << " within " << request_.timeout.count() << " s";
    return text.str();
  }

  std::shared_ptr<Stream> stream_;
  std::unique_ptr<Link> link_;
  BackendRequest request_;
  bool has_said_so_ = false;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<std::string> failure_;
  bool is_closed_ = false;
};

Watchdog::Watchdog(std::shared_ptr<Stream> stream, std::unique_ptr<Link> link,
                   BackendRequest request)
    : stream_(std::move(stream)),
      state_(std::make_shared<State>(stream_, std::move(link), std::move(request))) {
  std::promise<void> ended;
  ended_ = ended.get_future();
  std::thread([state = state_, ended = std::move(ended)]() mutable {
    std::exchange(state, nullptr)->watch();
    ended.set_value();
  }).detach();
  stream_->add(*this);
}

Watchdog::~Watchdog() {
  stream_->settle();
  stream_->remove(*this);
  state_->close();
  ended_.wait_for(std::chrono::seconds(5));
}

void Watchdog::exchange(Link::Messages sent, Link::Messages received) {
  check();
  const Stream::Blocking blocking(*stream_);
  try {
    state_->link().exchange(sent, received);
  } catch (const Error& error) {
    state_->fail(error.what());
  }
  check();
}

void Watchdog::abort() noexcept { state_->fail("the backend was aborted"); }

void Watchdog::check() const {
  if (const auto cause = state_->failure()) throw CommError(*cause);
  // The stream may have run on past a failure that the thread has yet to see.
  if (const auto cause = state_->link().failure()) throw CommError(*cause);
}

bool Watchdog::allows_graphs() const { return state_->link().is_queued(); }

}  // namespace lockstep::gpu
