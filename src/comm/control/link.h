#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <variant>

#include "base/os/fd.h"

namespace lockstep::comm {

/// The first message in each direction. See Handshake.
struct Challenge {
  std::string nonce;
};

/// The second.
struct Hello {
  /// From the card of the rank that accepts. It is new in each attempt to meet.
  uint64_t token = 0;
  int rank = 0;
  int size = 0;
  int pid = 0;
  std::string host;
  double timeout_seconds = 0;
  uint64_t visible_devices = 0;
  std::string proof;
};

/// Where a rank has been waiting for a while.
struct Stall {
  std::string call;
  int awaited = 0;
};

struct Heartbeat {
  std::optional<Stall> stall;
};

struct Failure {
  std::string cause;
};

struct Goodbye {};

/// One step of a Setup. `serial` counts the setups that the two ranks have shared.
struct Parcel {
  uint64_t serial = 0;
  /// The sender gives up, and `content` says why.
  bool refusal = false;
  std::string content;
  bool has_attachment = false;
  Fd attachment;
};

/// The sender has closed its end of a channel.
struct Closed {
  uint64_t serial = 0;
  int index = 0;
  /// See Channel::set_progress().
  uint64_t progress = 0;
};

using Message = std::variant<Challenge, Hello, Heartbeat, Failure, Goodbye, Parcel, Closed>;

/// A control connection between two ranks. It never blocks.
class Link {
 public:
  static constexpr size_t kMaxMessageBytes = size_t{4} << 20;

  Link() = default;
  explicit Link(Fd socket) : socket_(std::move(socket)) {}

  const Fd& socket() const { return socket_; }
  bool has_output() const { return !output_.empty(); }
  bool closed_by_peer() const { return closed_by_peer_; }

  /// Queues what the socket doesn't take at once.
  void send(Message message);
  void flush();
  /// The next message, if all of it has arrived. Throws Error if it is malformed or too long.
  std::optional<Message> receive(size_t max_bytes = kMaxMessageBytes);

 private:
  struct Frame {
    std::string bytes;
    Fd attachment;
  };

  std::optional<Message> parse_frame(size_t max_bytes);

  Fd socket_;
  std::deque<Frame> output_;
  std::string input_;
  std::deque<Fd> attachments_;
  bool closed_by_peer_ = false;
};

}  // namespace lockstep::comm
