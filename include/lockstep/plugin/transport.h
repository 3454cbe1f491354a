#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "lockstep/export.h"

namespace lockstep {

/// Moves messages between the members of one group. The library builds a host backend on it, with
/// the checks, deadlines and order of summation that shared memory has.
///
/// Messages with one peer and tag arrive in order. Buffers outlive the transport. No method has a
/// deadline of its own, and each throws if the connection is lost.
class LOCKSTEP_API Transport {
 public:
  /// Messages that were sent must still arrive. Must not wait for a peer.
  virtual ~Transport() = default;

  /// Returns the address that the peer needs for its connect().
  virtual std::string listen(int peer) = 0;
  /// Both ends call this, each for its peers in rising order.
  virtual void connect(int peer, std::string_view address) = 0;

  virtual void start_send(int peer, int tag, std::span<const std::byte> message) = 0;
  /// The message may be shorter than the buffer.
  virtual void start_recv(int peer, int tag, std::span<std::byte> buffer) = 0;
  /// Wait for the oldest unfinished send or receive with this peer and tag.
  virtual void finish_send(int peer, int tag) = 0;
  virtual void finish_recv(int peer, int tag) = 0;

  /// Called from another thread. Makes a blocked call, and every later one that would block, throw.
  virtual void abort() noexcept = 0;
};

struct TransportRequest {
  int rank = 0;
  int size = 1;
  /// The numeric IP address at which the other members reach this one.
  std::string address;
};

}  // namespace lockstep
