#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/deadline.h"
#include "server/http/event_loop.h"
#include "server/protocol/http_error.h"
#include "server/protocol/request_head.h"

namespace lockstep::server {

struct Reply {
  Status status = Status::kOk;
  std::string body;
  std::string content_type = "application/json";
  std::vector<std::pair<std::string, std::string>> headers;
};

/// Gets how many bytes were read, which is 0 at the body's end, or else an error.
using OnRead = std::function<void(size_t count, const std::exception_ptr& error)>;

/// What an exchange needs of its connection.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void read(std::span<std::byte> buffer, OnRead done) = 0;
  /// A stream's body follows in send_piece(), the last of which is empty.
  virtual void send(Reply reply, bool is_stream) = 0;
  virtual void send_piece(std::string_view piece) = 0;
  virtual bool is_backed_up() const = 0;
};

/// One request and its reply. Once the client has left, replying does nothing. Only head(),
/// is_over() and read_blocking() may be called off the event loop.
class Exchange : public std::enable_shared_from_this<Exchange> {
 public:
  Exchange(Transport& transport, RequestHead head, std::string peer);

  const RequestHead& head() const { return head_; }
  const std::string& peer() const { return peer_; }
  double seconds() const { return to_seconds(Clock::now() - started_); }

  /// Gives the whole body, or an error if it is longer than the limit, broken or too slow.
  void read_body(int64_t limit, std::function<void(std::string, const std::exception_ptr&)> done);
  /// Fills some of the buffer, and returns how much: 0 at the body's end. Throws HttpError.
  size_t read_blocking(EventLoop& loop, std::span<std::byte> buffer);

  void reply(Reply reply);
  void begin_stream(std::string content_type);
  void write(std::string_view piece);
  /// `outcome` is for the log, since the client has had its status.
  void end_stream(Status outcome);
  /// Whether the client has yet to take earlier pieces.
  bool is_backed_up() const { return transport_ != nullptr && transport_->is_backed_up(); }

  /// Called once the kernel has the whole reply, or the client has left. The last added goes first.
  void on_end(Task task);
  bool is_over() const { return is_over_; }
  Status outcome() const { return outcome_; }
  /// For the connection.
  void end(bool was_delivered);

  std::string log_note;  ///< Never a client's text.

 private:
  struct Body;

  void read(std::span<std::byte> buffer, OnRead done);
  void read_more(const std::shared_ptr<Body>& body);

  Transport* transport_;
  const RequestHead head_;
  const std::string peer_;
  const Clock::time_point started_ = Clock::now();
  uint64_t blocking_bytes_ = 0;  // The reading thread's.
  std::vector<Task> on_end_;
  Status outcome_ = Status::kOk;
  std::atomic<bool> is_over_ = false;
};

using ExchangePtr = std::shared_ptr<Exchange>;

}  // namespace lockstep::server
