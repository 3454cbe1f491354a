#pragma once

#include <poll.h>

#include <span>
#include <string>

#include "base/deadline.h"
#include "base/os/fd.h"
#include "lockstep/error.h"

/// Stream sockets that never block and are closed on exec. Failures throw CommError.
namespace lockstep::net {

/// A flag that poll() can wait for.
class Event {
 public:
  Event();

  int fd() const { return fd_.get(); }
  void set() const;
  void clear() const;

 private:
  Fd fd_;
};

/// What ends a wait early.
struct Limit {
  Deadline deadline = Deadline::never();
  const Event* cancel = nullptr;
};

/// Polls until a descriptor is ready. Returns false at the deadline, and throws if cancelled.
bool wait_any(std::span<pollfd> fds, const Limit& limit);
bool wait_for(const Fd& socket, short events, const Limit& limit);

struct Address {
  std::string host;
  int port = 0;

  bool operator==(const Address&) const = default;
};

std::string to_string(const Address& address);
/// The numeric address of this end.
Address local_address(const Fd& socket);

/// Somebody else listens there, or the address belongs to another host.
class AddressTaken : public CommError {
 public:
  using CommError::CommError;
};

Fd listen_tcp(const Address& address);
/// One attempt.
Fd connect_tcp(const Address& address, const Limit& limit);

/// Unix sockets in the abstract namespace, which leave no file behind. Only a process in the same
/// network namespace of the same kernel can connect; any other gets an empty Fd.
Fd listen_local(const std::string& name);
Fd connect_local(const std::string& name);
bool is_local(const Fd& socket);

/// Whether the other end is a process of this user, which only a Unix socket can tell.
bool is_own_user(const Fd& socket);
/// Whether the other end of a TCP connection is on this host.
bool is_own_host(const Fd& socket);

/// Empty if no connection waits. Throws if descriptors have run out.
Fd accept_from(const Fd& listener);

/// Sends what fits and returns its length. Nothing fits if the peer is gone, which reading shows.
/// `attachment`, unless negative, is a descriptor that travels with the first byte.
size_t send_some(const Fd& socket, std::string_view bytes, int attachment = -1);

struct Received {
  size_t count = 0;
  bool closed = false;
  Fd attachment;
};

/// Appends some of what has arrived.
Received receive_some(const Fd& socket, std::string& buffer);

}  // namespace lockstep::net
