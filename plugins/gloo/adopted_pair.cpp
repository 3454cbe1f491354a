#include "adopted_pair.h"

#include <gloo/transport/tcp/pair.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <future>

namespace lockstep::gloo_plugin {
namespace {

namespace tcp = gloo::transport::tcp;

/// Its base starts to listen. Only the device's thread accepts, so there it can stop that in time.
class AdoptedPair final : public tcp::Pair {
 public:
  AdoptedPair(tcp::Context& context, tcp::Device& device, int peer, Descriptor socket)
      : Pair(&context, &device, peer, context.getTimeout()) {
    const int on = 1;
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    const std::lock_guard lock(m_);
    peer_ = tcp::Address::fromPeerName(socket.get());
    if (fd_ >= 0) {
      device.unregisterDescriptor(fd_, this);
      ::close(fd_);
    }
    fd_ = socket.release();
    changeState(CONNECTED);
    device.registerDescriptor(fd_, EPOLLIN, this);
  }
};

/// Runs a task on the device's thread, by way of a descriptor that is ready from the start.
class Errand final : public tcp::Handler {
 public:
  Errand(tcp::Device& device, std::packaged_task<void()> task)
      : device_(device), task_(std::move(task)) {}

  void run() {
    std::future<void> done = task_.get_future();
    device_.registerDescriptor(ready_.get(), EPOLLIN, this);
    done.get();
  }

  void handleEvents(int /*events*/) override {
    device_.unregisterDescriptor(ready_.get(), this);
    std::exchange(task_, {})();  // This object may be gone before the call returns.
  }

 private:
  tcp::Device& device_;
  std::packaged_task<void()> task_;
  Descriptor ready_{::eventfd(1, EFD_CLOEXEC), "eventfd"};
};

}  // namespace

void adopt_pair(tcp::Context& context, tcp::Device& device, int peer, Descriptor socket) {
  std::packaged_task<void()> adopt([&] {
    context.getPair(peer) = std::make_unique<AdoptedPair>(context, device, peer, std::move(socket));
  });
  Errand(device, std::move(adopt)).run();
}

}  // namespace lockstep::gloo_plugin
