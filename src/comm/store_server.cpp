#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <list>

#include "base/error.h"
#include "base/log.h"
#include "base/socket.h"
#include "comm/store_client.h"
#include "comm/store_table.h"
#include "comm/thread.h"
#include "lockstep/comm/store.h"

namespace lockstep::comm {

class StoreServer::Impl {
 public:
  explicit Impl(const net::Address& address)
      : listener_(net::listen_tcp(address)),
        port_(net::local_address(listener_).port),
        thread_(start_thread("lockstep-store", [this] { run(); })) {}

  ~Impl() {
    stopping_ = true;
    stop_.set();
    thread_.join();
    // Closing is not enough while a forked child holds the sockets too.
    ::shutdown(listener_.get(), SHUT_RDWR);
    for (const Client& client : clients_) ::shutdown(client.socket.get(), SHUT_RDWR);
  }

  int port() const { return port_; }

 private:
  struct Client {
    Fd socket;
    StoreSession session;
  };

  /// Connections that never spoke the protocol must not use up the process's descriptors.
  static constexpr int kMaxStrangers = 128;

  void run() {
    while (!stopping_) {
      try {
        serve_ready();
      } catch (const std::exception& error) {
        log::warning("the store on port {}: {}", port_, error.what());
        // Whatever has run out stays so for a while, and polling again at once would spin.
        pollfd stop{stop_.fd(), POLLIN, 0};
        ::poll(&stop, 1, /*timeout=*/100);
      }
    }
  }

  void serve_ready() {
    std::vector<pollfd> fds = {{stop_.fd(), POLLIN, 0}, {listener_.get(), POLLIN, 0}};
    for (const Client& client : clients_) {
      const short events = client.session.output.empty() ? POLLIN : POLLIN | POLLOUT;
      fds.push_back({client.socket.get(), events, 0});
    }
    net::wait_any(fds, {});

    auto polled = fds.begin() + 2;
    for (Client& client : clients_) {
      if ((polled++->revents & ~POLLOUT) != 0 && !read_requests(client)) client.socket.reset();
    }
    clients_.remove_if([](const Client& client) { return !client.socket; });
    for (Client& client : clients_) {
      table_.serve_wait(client.session);
      std::string& output = client.session.output;
      if (!output.empty()) output.erase(0, net::send_some(client.socket, output));
    }
    if (fds[1].revents != 0) accept_client();
  }

  /// Returns whether to keep the connection.
  bool read_requests(Client& client) {
    if (net::receive_some(client.socket, client.session.input).closed) return false;
    try {
      table_.serve(client.session);
      return true;
    } catch (const Error& error) {
      const auto level = client.session.validated ? log::Level::kWarning : log::Level::kDebug;
      log::write(level, fmt::format("the store dropped a connection: {}", error.what()));
      return false;
    }
  }

  void accept_client() {
    const auto is_stranger = [](const Client& client) { return !client.session.validated; };
    if (std::ranges::count_if(clients_, is_stranger) >= kMaxStrangers) {
      clients_.erase(std::ranges::find_if(clients_, is_stranger));
    }
    if (Fd socket = net::accept_from(listener_)) clients_.push_back({std::move(socket)});
  }

  Fd listener_;
  int port_;
  StoreTable table_;
  std::list<Client> clients_;
  net::Event stop_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

StoreServer::StoreServer(const std::string& host, int port) {
  if (port != 0) check_port(port);
  impl_ = std::make_unique<Impl>(net::Address{host, port});
}

StoreServer::~StoreServer() = default;

int StoreServer::port() const { return impl_->port(); }

}  // namespace lockstep::comm
