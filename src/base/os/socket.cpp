#include "base/os/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>
#include <memory>
#include <vector>

#include "base/error.h"

namespace lockstep::net {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

using AddressList = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

AddressList resolve(const Address& address) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  const std::string port = std::to_string(address.port);
  addrinfo* found = nullptr;
  if (const int code = ::getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found)) {
    fail<CommError>("cannot resolve the host '{}': {}", address.host, ::gai_strerror(code));
  }
  return {found, &::freeaddrinfo};
}

void enable(const Fd& socket, int level, int option) {
  const int on = 1;
  ::setsockopt(socket.get(), level, option, &on, sizeof on);
}

int get_option(const Fd& socket, int option) {
  int value = 0;
  socklen_t length = sizeof value;
  ::getsockopt(socket.get(), SOL_SOCKET, option, &value, &length);
  return value;
}

Address address_of(const Fd& socket, decltype(&::accept) query) {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;
  auto* raw = reinterpret_cast<sockaddr*>(&storage);
  char host[NI_MAXHOST] = "";
  char port[NI_MAXSERV] = "";
  if (query(socket.get(), raw, &length) != 0 ||
      ::getnameinfo(raw, length, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    fail_errno<CommError>("cannot get a socket's address");
  }
  return {host, std::stoi(port)};
}

/// Returns an errno value.
int try_connect(const Fd& socket, const addrinfo& target, const Limit& limit) {
  if (::connect(socket.get(), target.ai_addr, target.ai_addrlen) != 0) {
    if (errno != EINPROGRESS) return errno;
    if (!wait_for(socket, POLLOUT, limit)) return ETIMEDOUT;
    if (const int code = get_option(socket, SO_ERROR)) return code;
  }
  // TCP connects a socket to itself if the kernel happens to give it the port that nobody serves.
  return local_address(socket) == address_of(socket, &::getpeername) ? ECONNREFUSED : 0;
}

/// Binds or connects a new Unix socket. Empty if that fails.
Fd open_local(const std::string& name, decltype(&::connect) action) {
  Fd socket(::socket(AF_UNIX, SOCK_STREAM | kSocketFlags, 0));
  if (!socket) fail_errno<CommError>("cannot make a socket");
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t copied = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const socklen_t length = offsetof(sockaddr_un, sun_path) + 1 + copied;
  if (action(socket.get(), reinterpret_cast<sockaddr*>(&address), length) != 0) return {};
  return socket;
}

struct Envelope {
  Envelope(const char* data, size_t size) : content{const_cast<char*>(data), size} {}

  iovec content;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{.msg_iov = &content,
                .msg_iovlen = 1,
                .msg_control = control,
                .msg_controllen = sizeof control};
};

}  // namespace

Event::Event() : fd_(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  if (!fd_) fail_errno<CommError>("cannot make an eventfd");
}

void Event::set() const { ::eventfd_write(fd(), 1); }

void Event::clear() const {
  eventfd_t count = 0;
  ::eventfd_read(fd(), &count);
}

bool wait_any(std::span<pollfd> fds, const Limit& limit) {
  std::vector<pollfd> all(fds.begin(), fds.end());
  all.push_back({limit.cancel != nullptr ? limit.cancel->fd() : -1, POLLIN, 0});
  int ready = 0;
  do {
    ready = ::poll(all.data(), all.size(), limit.deadline.poll_timeout());
    if (ready < 0 && errno != EINTR) fail_errno<CommError>("cannot poll");
  } while (ready < 0 || (ready == 0 && !limit.deadline.passed()));
  if (all.back().revents != 0) fail<CommError>("the wait was cancelled");
  std::copy_n(all.begin(), fds.size(), fds.begin());
  return ready > 0;
}

bool wait_for(const Fd& socket, short events, const Limit& limit) {
  pollfd entry{socket.get(), events, 0};
  return wait_any({&entry, 1}, limit);
}

std::string to_string(const Address& address) {
  if (address.host.find(':') == std::string::npos) {
    return fmt::format("{}:{}", address.host, address.port);
  }
  return fmt::format("[{}]:{}", address.host, address.port);
}

Address local_address(const Fd& socket) { return address_of(socket, &::getsockname); }

Fd listen_tcp(const Address& address) {
  const AddressList candidates = resolve(address);
  int code = 0;
  for (const addrinfo* at = candidates.get(); at != nullptr; at = at->ai_next) {
    Fd socket(::socket(at->ai_family, SOCK_STREAM | kSocketFlags, 0));
    if (socket) enable(socket, SOL_SOCKET, SO_REUSEADDR);
    if (socket && ::bind(socket.get(), at->ai_addr, at->ai_addrlen) == 0 &&
        ::listen(socket.get(), SOMAXCONN) == 0) {
      return socket;
    }
    code = errno;
    // Serving the name's other address would split its clients between two servers.
    if (code == EADDRINUSE) break;
  }
  const std::string message = fmt::format("cannot listen on {}: {}", to_string(address),
                                          std::generic_category().message(code));
  if (code == EADDRINUSE || code == EADDRNOTAVAIL) throw AddressTaken(message);
  throw CommError(message);
}

Fd connect_tcp(const Address& address, const Limit& limit) {
  const AddressList candidates = resolve(address);
  int code = 0;
  for (const addrinfo* at = candidates.get(); at != nullptr; at = at->ai_next) {
    Fd socket(::socket(at->ai_family, SOCK_STREAM | kSocketFlags, 0));
    code = socket ? try_connect(socket, *at, limit) : errno;
    if (code != 0) continue;
    enable(socket, IPPROTO_TCP, TCP_NODELAY);
    return socket;
  }
  errno = code;
  fail_errno<CommError>("cannot connect to {}", to_string(address));
}

Fd listen_local(const std::string& name) {
  Fd socket = open_local(name, &::bind);
  if (!socket || ::listen(socket.get(), SOMAXCONN) != 0) {
    fail_errno<CommError>("cannot listen on the Unix socket {}", name);
  }
  return socket;
}

Fd connect_local(const std::string& name) { return open_local(name, &::connect); }

bool is_local(const Fd& socket) { return get_option(socket, SO_DOMAIN) == AF_UNIX; }

bool is_own_user(const Fd& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return is_local(socket) &&
         ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == ::geteuid();
}

bool is_own_host(const Fd& socket) {
  try {
    const std::string peer = address_of(socket, &::getpeername).host;
    return peer == local_address(socket).host || peer == "127.0.0.1" || peer == "::ffff:127.0.0.1";
  } catch (const CommError&) {
    return false;  // It has hung up already.
  }
}

Fd accept_from(const Fd& listener) {
  Fd socket(::accept4(listener.get(), nullptr, nullptr, kSocketFlags));
  if (!socket && (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS)) {
    fail_errno<CommError>("cannot accept a connection");
  }
  if (socket && !is_local(socket)) enable(socket, IPPROTO_TCP, TCP_NODELAY);
  return socket;
}

size_t send_some(const Fd& socket, std::string_view bytes, int attachment) {
  Envelope envelope(bytes.data(), bytes.size());
  if (attachment >= 0) {
    cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
    control->cmsg_len = CMSG_LEN(sizeof attachment);
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(control), &attachment, sizeof attachment);
  } else {
    envelope.header.msg_controllen = 0;
  }
  return std::max<ssize_t>(::sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL), 0);
}

Received receive_some(const Fd& socket, std::string& buffer) {
  char chunk[1 << 14];
  Envelope envelope(chunk, sizeof chunk);
  // Room for exactly one descriptor, so that the kernel drops any more.
  envelope.header.msg_controllen = CMSG_LEN(sizeof(int));
  const ssize_t count = ::recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
  if (count <= 0) return {.closed = count == 0 || (errno != EAGAIN && errno != EINTR)};
  buffer.append(chunk, count);

  Received received{.count = static_cast<size_t>(count)};
  const cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
  if (control != nullptr && control->cmsg_type == SCM_RIGHTS) {
    int attachment = -1;
    std::memcpy(&attachment, CMSG_DATA(control), sizeof attachment);
    received.attachment.reset(attachment);
  }
  return received;
}

}  // namespace lockstep::net
