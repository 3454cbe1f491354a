#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <list>

#include "base/error.h"
#include "base/os/log.h"
#include "base/os/socket.h"
#include "base/os/thread.h"
#include "comm/store/store_client.h"
#include "comm/store/store_table.h"
#include "lockstep/comm/store.h"

namespace lockstep::comm {

class StoreServer::Impl {
 public:
  Impl(const net::Address& address, const JobSecret& secret)
      : listener_(net::listen_tcp(address)),
        port_(net::local_address(listener_).port),
        trusts_own_host_(secret.trusts_own_host()),
        table_(secret),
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

  /// Connections that were never admitted must not use up the process's descriptors.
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
      if (client.session.turned_away) report_intruder();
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
      const auto level = is_stranger(client) ? log::Level::kDebug : log::Level::kWarning;
      log::write(level, fmt::format("the store dropped a connection: {}", error.what()));
      return false;
    }
  }

  static bool is_stranger(const Client& client) {
    return !client.session.validated || client.session.challenge.has_value();
  }

  // Only once, or a stranger could fill the log.
  void report_intruder() {
    if (std::exchange(has_reported_, true)) return;
    log::warning(
        "the store on port {} turned away a process that lacks the job's secret; if that was a "
        "rank, {}",
        port_, kSecretRemedy);
  }

  void accept_client() {
    if (std::ranges::count_if(clients_, is_stranger) >= kMaxStrangers) {
      clients_.erase(std::ranges::find_if(clients_, is_stranger));
    }
    Client client{net::accept_from(listener_)};
    if (!client.socket) return;
    if (!trusts_own_host_ || !net::is_own_host(client.socket)) {
      client.session.challenge = random_secret();
    }
    clients_.push_back(std::move(client));
  }

  Fd listener_;
  int port_;
  bool trusts_own_host_;
  bool has_reported_ = false;
  StoreTable table_;
  std::list<Client> clients_;
  net::Event stop_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

StoreServer::StoreServer(const std::string& host, int port, const std::string& secret) {
  if (port != 0) check_port(port);
  impl_ = std::make_unique<Impl>(net::Address{host, port}, JobSecret(secret));
}

StoreServer::~StoreServer() = default;

int StoreServer::port() const { return impl_->port(); }

}  // namespace lockstep::comm
