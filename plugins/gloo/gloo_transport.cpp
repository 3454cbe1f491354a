// The transport "gloo": point-to-point messages over Gloo's TCP pairs. Gloo's own collectives are
// not used, since the order of their sums depends on the size of the message.

#include <fcntl.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>

#include <csignal>
#include <deque>
#include <future>
#include <list>
#include <map>
#include <mutex>
#include <stdexcept>
#include <thread>

#include "adopted_pair.h"
#include "lockstep/plugin/plugin.h"

namespace {

using namespace std::chrono_literals;
using namespace lockstep::gloo_plugin;
using gloo::transport::UnboundBuffer;
namespace tcp = gloo::transport::tcp;

/// The library keeps the deadlines, and a timeout inside Gloo would close every connection.
constexpr std::chrono::milliseconds kForever = 24h * 365 * 30;

/// A second handle on a pair's socket, which Gloo closes without regard for what is still on its
/// way.
class PairSocket {
 public:
  explicit PairSocket(const Descriptor& socket)
      : socket_(::fcntl(socket.get(), F_DUPFD_CLOEXEC, 0), "dup") {}
  PairSocket(const PairSocket&) = delete;
  PairSocket& operator=(const PairSocket&) = delete;

  // This reaches the peer even if a forked child still holds the socket.
  ~PairSocket() { ::shutdown(socket_.get(), SHUT_WR); }

  /// Whatever the peer sends to a closed socket resets the connection and drops these.
  bool has_unsent_bytes() const {
    tcp_info info{};
    socklen_t length = sizeof info;
    ::getsockopt(socket_.get(), IPPROTO_TCP, TCP_INFO, &info, &length);
    int bytes = 0;
    return info.tcpi_state == TCP_ESTABLISHED && ::ioctl(socket_.get(), SIOCOUTQNSD, &bytes) == 0 &&
           bytes > 0;
  }

 private:
  Descriptor socket_;
};

/// Gloo writes to its sockets from the calling thread too, and without MSG_NOSIGNAL.
class NoSigpipe {
 public:
  NoSigpipe() {
    ::sigemptyset(&sigpipe_);
    ::sigaddset(&sigpipe_, SIGPIPE);
    ::pthread_sigmask(SIG_BLOCK, &sigpipe_, &saved_);
  }

  ~NoSigpipe() {
    if (::sigismember(&saved_, SIGPIPE) != 0) return;
    const timespec at_once{};
    ::sigtimedwait(&sigpipe_, nullptr, &at_once);
    ::pthread_sigmask(SIG_SETMASK, &saved_, nullptr);
  }

 private:
  sigset_t sigpipe_{};
  sigset_t saved_{};
};

/// Gloo's I/O thread inherits its signal mask and scheduling policy from the thread that makes the
/// device. As a batch thread it doesn't preempt the caller, whose lock it would only spin on.
std::shared_ptr<tcp::Device> create_device() {
  const auto create = [] {
    sigset_t all;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_SETMASK, &all, nullptr);
    const sched_param priority{};
    ::pthread_setschedparam(::pthread_self(), SCHED_BATCH, &priority);
    ::pthread_setname_np(::pthread_self(), "lockstep-gloo");
    tcp::attr attributes;
    attributes.hostname = "127.0.0.1";  // It makes no connection itself; see adopt_pair().
    return std::static_pointer_cast<tcp::Device>(tcp::CreateDevice(attributes));
  };
  return std::async(std::launch::async, create).get();
}

class GlooTransport final : public lockstep::Transport {
 public:
  explicit GlooTransport(const lockstep::TransportRequest& request)
      : address_(request.address),
        device_(create_device()),
        context_(std::static_pointer_cast<tcp::Context>(
            device_->createContext(request.rank, request.size))) {
    context_->setTimeout(0ms);  // None.
  }

  ~GlooTransport() override {
    const auto deadline = std::chrono::steady_clock::now() + 200ms;
    for (const PairSocket& socket : sockets_) {
      while (socket.has_unsent_bytes() && std::chrono::steady_clock::now() < deadline) {
        std::this_thread::sleep_for(1ms);
      }
    }
    // Before the buffers, which the I/O thread may still be filling.
    for (int peer = 0; peer < context_->size; ++peer) context_->getPair(peer).reset();
  }

  // The higher rank of a pair calls the lower.
  std::string listen(int peer) override {
    if (peer < context_->rank) return {};
    return listeners_.try_emplace(peer, address_).first->second.invitation();
  }

  void connect(int peer, std::string_view invitation) override {
    Descriptor socket = peer < context_->rank ? call(invitation, cancel_)
                                              : listeners_.extract(peer).mapped().accept(cancel_);
    sockets_.emplace_back(socket);
    adopt_pair(*context_, *device_, peer, std::move(socket));
  }

  void start_send(int peer, int tag, std::span<const std::byte> message) override {
    const NoSigpipe guard;
    auto buffer =
        context_->createUnboundBuffer(const_cast<std::byte*>(message.data()), message.size());
    buffer->send(peer, tag);
    sends_[{peer, tag}].push_back(std::move(buffer));
  }

  void start_recv(int peer, int tag, std::span<std::byte> room) override {
    const NoSigpipe guard;
    auto buffer = context_->createUnboundBuffer(room.data(), room.size());
    buffer->recv(peer, tag);
    receives_[{peer, tag}].push_back(std::move(buffer));
  }

  void finish_send(int peer, int tag) override {
    Pending& pending = sends_.at({peer, tag});
    UnboundBuffer& buffer = *pending.at(0);
    block([&] { buffer.waitSend(kForever); }, [&] { buffer.abortWaitSend(); });
    pending.pop_front();
  }

  void finish_recv(int peer, int tag) override {
    Pending& pending = receives_.at({peer, tag});
    UnboundBuffer& buffer = *pending.at(0);
    block([&] { buffer.waitRecv(kForever); }, [&] { buffer.abortWaitRecv(); });
    pending.pop_front();
  }

  void abort() noexcept override {
    const std::lock_guard lock(mutex_);
    aborted_ = true;
    ::eventfd_write(cancel_.get(), 1);
    if (unblock_) unblock_();
  }

 private:
  using Pending = std::deque<std::unique_ptr<UnboundBuffer>>;

  /// Runs `wait`, which abort() ends by calling `unblock`.
  template <typename Wait>
  void block(const Wait& wait, std::function<void()> unblock) {
    if (!set_unblock(std::move(unblock))) throw std::runtime_error("the transport was aborted");
    try {
      wait();
    } catch (...) {
      set_unblock(nullptr);
      throw;
    }
    if (!set_unblock(nullptr)) throw std::runtime_error("the transport was aborted");
  }

  /// Returns false once aborted.
  bool set_unblock(std::function<void()> unblock) {
    const std::lock_guard lock(mutex_);
    unblock_ = aborted_ ? nullptr : std::move(unblock);
    return !aborted_;
  }

  std::string address_;
  std::shared_ptr<tcp::Device> device_;
  std::shared_ptr<tcp::Context> context_;
  std::map<int, Listener> listeners_;
  Descriptor cancel_{::eventfd(0, EFD_CLOEXEC), "eventfd"};
  std::list<PairSocket> sockets_;
  /// By peer and tag.
  std::map<std::pair<int, int>, Pending> sends_;
  std::map<std::pair<int, int>, Pending> receives_;

  std::mutex mutex_;
  std::function<void()> unblock_;
  bool aborted_ = false;
};

std::unique_ptr<lockstep::Transport> create_transport(const lockstep::TransportRequest& request) {
  return std::make_unique<GlooTransport>(request);
}

}  // namespace

const lockstep::Plugin* lockstep_plugin() {
  static constexpr lockstep::TransportEntry kTransports[] = {{"gloo", create_transport}};
  static constexpr lockstep::Plugin kPlugin{.transports = kTransports};
  return &kPlugin;
}
