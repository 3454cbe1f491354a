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
#include "protocol/requests/http_error.h"
#include "server/http/event_loop.h"
#include "server/http/memory_budget.h"
#include "server/http/request_head.h"

namespace lockstep::server {

using protocol::HttpError;
using protocol::Status;

struct Reply {
  Status status = Status::kOk;
  std::string body;
  std::string content_type = "application/json";
  std::vector<std::pair<std::string, std::string>> headers;
};

/// Gets how many bytes were read, which is 0 at the body's end, or else an error.
using OnRead = std::function<void(size_t count, const std::exception_ptr& error)>;

/// See Exchange::require_memory().
struct MemoryShortfall : std::exception {
  explicit MemoryShortfall(int64_t bytes) : needed(bytes) {}

  int64_t needed;
};

/// What an exchange needs of its connection.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void read(std::span<std::byte> buffer, OnRead done) = 0;
  /// A stream's body follows in send_piece(), the last of which is empty.
  virtual void send(Reply reply, bool is_stream) = 0;
  virtual void send_piece(std::string_view piece) = 0;
  virtual bool is_backed_up() const = 0;
  virtual void close() = 0;
};

/// One request and its reply. Once the client has left, replying does nothing. Only head(),
/// is_over(), read_blocking() and require_memory() may be called off the event loop.
class Exchange : public std::enable_shared_from_this<Exchange> {
 public:
  Exchange(Transport& transport, std::shared_ptr<Account> account, RequestHead head,
           std::string peer);

  const RequestHead& head() const { return head_; }
  const std::string& peer() const { return peer_; }
  double seconds() const { return to_seconds(Clock::now() - started_); }

  /// A control call of the usual size never waits for memory, since it may be what frees some.
  void mark_as_control() { is_control_ = true; }
  bool is_control() const { return is_control_; }
  /// Waits for the memory, or fails if the client leaves or has to make room. One at a time.
  void reserve(int64_t bytes, OnLease done);
  /// The most that reserve() would not refuse outright.
  int64_t reservable_bytes() const { return account_->reservable_bytes(); }
  /// At once, for memory that is in use already.
  LeasePtr take(int64_t bytes) { return account_->take(bytes); }
  /// For work that learns only as it goes how much memory it needs. It calls require_memory() with
  /// its total so far, which throws MemoryShortfall if that is more than it is allowed.
  void allow_memory(int64_t bytes) { allowed_bytes_ = bytes; }
  void require_memory(int64_t bytes) const;
  /// For whoever can give up the request's memory, when the budget wants it back.
  void on_evicted(Account::Evict evict) { on_evicted_ = std::move(evict); }

  void read(std::span<std::byte> buffer, OnRead done);
  /// Fills some of the buffer, and returns how much: 0 at the body's end. Throws HttpError.
  size_t read_blocking(EventLoop& loop, std::span<std::byte> buffer);

  void reply(Reply reply);
  void begin_stream(std::string content_type);
  void write(std::string_view piece);
  /// `outcome` is for the log, since the client has had its status.
  void end_stream(Status outcome);
  /// Closes the connection, so that the client sees that its reply is not whole.
  void cut();
  /// Runs the task once the client is taking the last piece, or never if it leaves. One at a time.
  void when_writable(Task task);

  /// Called once the kernel has the whole reply, or the client has left. The last added goes first.
  void on_end(Task task);
  bool is_over() const { return is_over_; }
  Status outcome() const { return outcome_; }

  /// These three are for the connection.
  void end(bool was_delivered);
  void notify_writable();
  void evict(const std::exception_ptr& cause) const;

  std::string log_note;  ///< Never a client's text.

 private:
  Transport* transport_;
  const std::shared_ptr<Account> account_;
  const RequestHead head_;
  const std::string peer_;
  const Clock::time_point started_ = Clock::now();
  uint64_t blocking_bytes_ = 0;  // The reading thread's.
  bool is_control_ = false;
  bool is_newcomer_ = true;
  int64_t allowed_bytes_ = 0;
  Account::Evict on_evicted_;
  Task on_writable_;
  std::vector<Task> on_end_;
  Status outcome_ = Status::kOk;
  std::atomic<bool> is_over_ = false;
};

using ExchangePtr = std::shared_ptr<Exchange>;

}  // namespace lockstep::server
