#include "connection.h"

#include <netdb.h>
#include <poll.h>
#include <sys/random.h>
#include <sys/socket.h>

#include <cstring>
#include <list>
#include <memory>
#include <stdexcept>
#include <system_error>
#include <vector>

namespace lockstep::gloo_plugin {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr size_t kMaxStrangers = 64;

struct Invitation {
  Ticket ticket{};
  socklen_t length = sizeof(sockaddr_storage);
  sockaddr_storage address{};
};

void require(bool succeeded, const char* what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

Descriptor listen_on(const std::string& address) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int code = ::getaddrinfo(address.c_str(), "0", &hints, &found)) {
    throw std::runtime_error("cannot resolve " + address + ": " + ::gai_strerror(code));
  }
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(found, &::freeaddrinfo);
  Descriptor socket(::socket(found->ai_family, SOCK_STREAM | kSocketFlags, 0), "socket");
  require(::bind(socket.get(), found->ai_addr, found->ai_addrlen) == 0, "bind");
  require(::listen(socket.get(), SOMAXCONN) == 0, "listen");
  return socket;
}

void await_any(std::vector<pollfd> fds, const Descriptor& cancel) {
  fds.push_back({cancel.get(), POLLIN, 0});
  while (::poll(fds.data(), fds.size(), /*timeout=*/-1) < 0) require(errno == EINTR, "poll");
  if (fds.back().revents != 0) throw std::runtime_error("the transport was aborted");
}

struct Caller {
  /// Reads no further than the ticket. Returns whether more of it may come.
  bool hear() {
    const ssize_t count = ::recv(socket.get(), shown.data() + heard, shown.size() - heard, 0);
    if (count <= 0) return count < 0 && (errno == EAGAIN || errno == EINTR);
    heard += count;
    return heard < shown.size();
  }

  /// Takes the same time wherever they differ.
  bool has_shown(const Ticket& ticket) const {
    int difference = 0;
    for (size_t i = 0; i < ticket.size(); ++i) difference |= shown[i] ^ ticket[i];
    return heard == ticket.size() && difference == 0;
  }

  Descriptor socket;
  Ticket shown{};
  size_t heard = 0;
};

}  // namespace

Descriptor::Descriptor(int fd, const char* what) : fd_(fd) { require(fd >= 0, what); }

Listener::Listener(const std::string& address) : socket_(listen_on(address)) {
  require(::getrandom(ticket_.data(), ticket_.size(), 0) == std::ssize(ticket_), "getrandom");
}

std::string Listener::invitation() const {
  Invitation own{.ticket = ticket_};
  require(::getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&own.address), &own.length) == 0,
          "getsockname");
  return {reinterpret_cast<const char*>(&own), sizeof own};
}

Descriptor Listener::accept(const Descriptor& cancel) const {
  std::list<Caller> callers;
  while (true) {
    std::vector<pollfd> fds = {{socket_.get(), POLLIN, 0}};
    for (const Caller& caller : callers) fds.push_back({caller.socket.get(), POLLIN, 0});
    await_any(std::move(fds), cancel);

    const int socket = ::accept4(socket_.get(), nullptr, nullptr, kSocketFlags);
    require(socket >= 0 || (errno != EMFILE && errno != ENFILE), "accept");
    if (socket >= 0) callers.push_back({{socket, "accept"}});
    for (auto caller = callers.begin(); caller != callers.end();) {
      const bool may_say_more = caller->hear();
      if (caller->has_shown(ticket_)) return std::move(caller->socket);
      caller = may_say_more ? std::next(caller) : callers.erase(caller);
    }
    if (callers.size() > kMaxStrangers) callers.pop_front();
  }
}

Descriptor call(std::string_view invitation, const Descriptor& cancel) {
  Invitation theirs;
  if (invitation.size() != sizeof theirs) throw std::runtime_error("its address is malformed");
  std::memcpy(&theirs, invitation.data(), sizeof theirs);
  Descriptor socket(::socket(theirs.address.ss_family, SOCK_STREAM | kSocketFlags, 0), "socket");
  const auto* address = reinterpret_cast<const sockaddr*>(&theirs.address);
  require(::connect(socket.get(), address, theirs.length) == 0 || errno == EINPROGRESS, "connect");
  await_any({{socket.get(), POLLOUT, 0}}, cancel);
  // If connecting has failed, this reports why.
  const Ticket& ticket = theirs.ticket;
  require(::send(socket.get(), ticket.data(), ticket.size(), MSG_NOSIGNAL) == std::ssize(ticket),
          "connect");
  return socket;
}

}  // namespace lockstep::gloo_plugin
