// The only file that includes Beast.

#include "server/http/connection.h"

#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/buffer_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <limits>

#include "base/ascii.h"
#include "base/os/log.h"
#include "protocol/requests/limits.h"
#include "server/http/client_stream.h"
#include "server/http/pace.h"

namespace lockstep::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;

using ErrorCode = boost::system::error_code;
using Socket = ClientStream::Socket;
using Parser = http::request_parser<http::buffer_body>;

// Beast reads no more at a time than its buffer has room for. It also bounds a chunk's header.
constexpr size_t kInputBytes = 64 << 10;
constexpr size_t kFirstReadBytes = 512;

RequestHead head_of(const Parser& parser) {
  const auto& message = parser.get();
  RequestHead head{std::string(message.method_string()), std::string(message.target())};
  for (const auto& field : message) {
    head.headers[lower_case(std::string(field.name_string()))] = std::string(field.value());
  }
  if (const auto length = parser.content_length()) head.content_length = *length;
  if (parser.is_done()) head.content_length = 0;
  return head;
}

// With the connection's own state. Both the parser and the exchange keep the fields.
size_t bytes_of(const Parser& parser) {
  constexpr size_t kStateBytes = 4 << 10;
  constexpr size_t kNodeBytes = 128;
  size_t bytes = parser.get().target().size();
  for (const auto& field : parser.get())
    bytes += kNodeBytes + field.name_string().size() + field.value().size();
  return kStateBytes + 2 * bytes;
}

class BeastConnection final : public Connection,
                              public Transport,
                              public std::enable_shared_from_this<BeastConnection> {
 public:
  BeastConnection(EventLoop& loop, Fd socket, const ConnectionOptions& options)
      : options_(options), socket_(loop.context().get_executor()) {
    ErrorCode error;
    // The protocol matters only to a socket that Asio opens itself.
    if (!socket_.assign(asio::ip::tcp::v4(), socket.get(), error)) socket.release();
    peer_ = socket_.remote_endpoint(error).address().to_string();
  }

  void open() {
    account_ = std::make_shared<Account>(
        options_.budget, [weak = weak_from_this()](const std::exception_ptr& cause) {
          if (const auto self = weak.lock()) self->evict(cause);
        });
    memory_ = account_->take(0);
    options_.tls ? await_handshake() : await_request();
  }

  void read(std::span<std::byte> buffer, OnRead done) override {
    if (parser_->is_done()) return done(0, nullptr);
    if (std::exchange(expects_continue_, false)) queue("HTTP/1.1 100 Continue\r\n\r\n");
    input_.reserve(std::min(buffer.size(), kInputBytes));
    parser_->get().body() = {.data = buffer.data(), .size = buffer.size()};
    read_deadline_ = Deadline::after(options_.timeout);
    is_reading_ = true;
    reading_pace_.begin_wait();
    recount();
    http::async_read(stream_, input_, *parser_,
                     [self = shared_from_this(), room = buffer.size(), done = std::move(done)](
                         ErrorCode error, size_t) { self->on_body(error, room, done); });
  }

  void send(Reply reply, bool is_stream) override {
    is_chunked_ = is_stream && parser_->get().version() >= 11;
    keeps_alive_ = keeps_alive_ && parser_->is_done() && parser_->keep_alive() &&
                   parser_->get().version() >= 11;
    is_reply_whole_ = !is_stream;
    std::string head = format_head(reply, is_stream);
    if (exchange_->head().method == "HEAD") return queue(std::move(head));
    if (reply.body.size() <= kInputBytes) return queue(head + reply.body);
    queue(std::move(head));
    queue(std::move(reply.body));
  }

  void send_piece(std::string_view piece) override {
    is_reply_whole_ = piece.empty();
    queue(is_chunked_ ? fmt::format("{:x}\r\n{}\r\n", piece.size(), piece) : std::string(piece));
  }

  bool is_backed_up() const override { return !queued_.empty(); }

  void check_deadlines() override {
    if (is_closed() || write_deadline_.passed()) return close();
    if (departure_check_.passed() && has_peer_left()) return close();
    if (read_deadline_.passed() && !parser_) return close();  // In the handshake.
    if (read_deadline_.passed()) return cancel_read(read_failure_ ? read_failure_ : timeout());
    if (!options_.budget.is_short()) return;
    // With TLS even an idle connection holds much. A new one is spared, since a client that opens
    // thousands at once is slow to come back to each.
    const bool has_idled = idle_since_ && Clock::now() - *idle_since_ > Pace::kPatience;
    if (is_stalled() || (has_idled && has_served_ && stream_.has_tls())) drop(too_slow());
  }

  bool is_stalled() const override {
    if (exchange_ && exchange_->is_control()) return false;
    return reading_pace_.is_stalled() || writing_pace_.is_stalled();
  }

  std::optional<Clock::time_point> idle_since() const override { return idle_since_; }
  void stop_keeping_alive() override { keeps_alive_ = false; }
  bool is_closed() const override { return !socket_.is_open(); }

  void close() override {
    ErrorCode ignored;
    socket_.close(ignored);  // NOLINT(bugprone-unused-return-value)
    if (exchange_) std::exchange(exchange_, nullptr)->end(/*was_delivered=*/false);
    if (account_->is_waiting()) account_->refuse(timeout());  // Its handshake's wait.
  }

 private:
  // A client takes no memory before its first byte, which also tells whether it speaks TLS.
  void await_handshake() {
    idle_since_ = Clock::now();
    read_deadline_ = Deadline::after(options_.timeout);
    socket_.async_wait(Socket::wait_read, [self = shared_from_this()](ErrorCode error) {
      const std::optional<bool> is_tls = error ? std::nullopt : self->stream_.begins_with_tls();
      if (!is_tls) return self->close();
      if (!*is_tls) return self->await_request();  // To tell it so.
      self->account_->reserve(ClientStream::kTlsBytes + ClientStream::kFurtherHandshakeBytes,
                              Claimant::kSmallNewcomer,
                              std::bind_front(&BeastConnection::shake_hands, self));
    });
  }

  void shake_hands(LeasePtr memory, const std::exception_ptr& refusal) {
    if (refusal || is_closed()) return close();
    tls_memory_ = std::move(memory);
    idle_since_ = Clock::now();  // The wait for memory was not the client's fault.
    read_deadline_ = Deadline::after(options_.timeout);
    stream_.start_tls(*options_.tls,
                      std::bind_front(&BeastConnection::on_handshake, shared_from_this()));
  }

  void on_handshake(ErrorCode error) {
    if (is_closed()) return;
    if (!error) {
      tls_memory_->resize(ClientStream::kTlsBytes);
      return await_request();
    }
    log::info("{} failed in the TLS handshake: {}", peer_, error.message());
    stop_sending();
  }

  void await_request() {
    parser_.emplace();
    parser_->header_limit(protocol::Limits::kHeadBytes);
    parser_->body_limit(std::numeric_limits<uint64_t>::max());  // Each route has its own.
    idle_since_ = Clock::now();
    read_deadline_ = Deadline::after(options_.timeout);
    head_bytes_ = 0;
    skip_line_ends();
  }

  // Some clients send one after a body, which HTTP allows and Beast does not.
  void skip_line_ends() {
    if (is_reading_ahead_) return;
    const std::string_view input(static_cast<const char*>(input_.data().data()), input_.size());
    input_.consume(std::min(input.find_first_not_of("\r\n"), input.size()));
    input_.size() > 0 ? read_head() : read_ahead();
  }

  // Waits for the first bytes after a request, or for the client to leave.
  void read_ahead() {
    is_reading_ahead_ = true;
    if (input_.capacity() > kFirstReadBytes) input_.shrink_to_fit();
    stream_.async_read_some(input_.prepare(kFirstReadBytes),
                            [self = shared_from_this()](ErrorCode error, size_t count) {
                              self->on_read_ahead(error, count);
                            });
    recount();
  }

  void on_read_ahead(ErrorCode error, size_t count) {
    is_reading_ahead_ = false;
    if (error || read_failure_) return close();
    input_.commit(count);
    if (exchange_) return watch_for_departure();
    is_ending_ ? discard_input() : skip_line_ends();
  }

  void read_head() {
    head_bytes_ = 2 * protocol::Limits::kHeadBytes;  // What the input may grow to meanwhile.
    recount();
    is_reading_ = true;
    reading_pace_ = {};
    reading_pace_.begin_wait();
    http::async_read_header(
        stream_, input_, *parser_,
        [self = shared_from_this()](ErrorCode error, size_t) { self->on_head(error); });
  }

  void end_read(size_t count) {
    read_deadline_ = Deadline::never();
    is_reading_ = false;
    reading_pace_.end_wait(count);
    recount();
  }

  void on_head(ErrorCode error) {
    head_bytes_ = bytes_of(*parser_);
    end_read(0);
    if (is_closed() || (error && !parser_->got_some())) return close();
    idle_since_.reset();
    exchange_ = std::make_shared<Exchange>(*this, account_,
                                           error ? RequestHead() : head_of(*parser_), peer_);
    expects_continue_ = boost::beast::iequals(parser_->get()[http::field::expect], "100-continue");
    departure_check_ = Deadline::after(std::chrono::seconds(1));  // Its body may have to wait.
    if (!error && parser_->is_done()) watch_for_departure();
    const bool lacks_tls = options_.tls && !stream_.has_tls();
    keeps_alive_ = keeps_alive_ && !lacks_tls;
    options_.on_request(ExchangePtr(exchange_), lacks_tls ? needs_tls() : explain(error, "head"));
  }

  static std::exception_ptr needs_tls() {
    return std::make_exception_ptr(
        HttpError(Status::kBadRequest, "this port speaks TLS; use https:// in place of http://"));
  }

  void on_body(ErrorCode error, size_t room, const OnRead& done) {
    const size_t count = room - parser_->get().body().size;
    end_read(count);
    departure_check_ = Deadline::after(std::chrono::seconds(1));
    if (error == http::error::need_buffer) error = {};
    if (!error && parser_->is_done()) watch_for_departure();
    done(count, explain(error, "body"));
  }

  std::exception_ptr timeout() const {
    return std::make_exception_ptr(HttpError(
        Status::kRequestTimeout, "the request's {} did not come within {} s (--client-timeout)",
        exchange_ ? "body" : "head", options_.timeout.count()));
  }

  static std::exception_ptr too_slow() {
    return std::make_exception_ptr(
        HttpError(Status::kRequestTimeout,
                  "the request took more than {} s for a MiB while others waited for memory "
                  "(--client-memory-bytes)",
                  Pace::kPatience.count()));
  }

  void cancel_read(const std::exception_ptr& cause) {
    read_failure_ = cause;
    read_deadline_ = Deadline(Clock::now());
    socket_.cancel();  // If the read is between two of its steps, the next check gets it.
  }

  // A client that does not read cannot be told why.
  void drop(const std::exception_ptr& cause) { is_reading_ ? cancel_read(cause) : close(); }

  void evict(const std::exception_ptr& cause) {
    if (is_closed()) return;
    if (is_reading_ || is_writing_ || !exchange_) return drop(cause);
    ExchangePtr(exchange_)->evict(cause);
  }

  void recount() {
    memory_->resize(static_cast<int64_t>(head_bytes_ + input_.capacity() + queued_.capacity() +
                                         writing_.capacity()));
  }

  std::exception_ptr explain(ErrorCode error, std::string_view part) const {
    if (read_failure_) return read_failure_;
    if (!error) return nullptr;
    if (error == http::error::header_limit) {
      return std::make_exception_ptr(HttpError(
          Status::kHeadTooLarge, "the request's head is larger than the limit of {} bytes",
          protocol::Limits::kHeadBytes));
    }
    return std::make_exception_ptr(
        HttpError(Status::kBadRequest, "the request's {} is broken: {}", part, error.message()));
  }

  // Even behind input that has not been read.
  bool has_peer_left() {
    pollfd watch{.fd = socket_.native_handle(), .events = POLLRDHUP};
    return exchange_ && !is_reading_ && ::poll(&watch, 1, 0) > 0;
  }

  // Only a read sees a client that ends TLS and keeps its socket. Once a line end or the next
  // request has come, each check has to look instead.
  void watch_for_departure() {
    departure_check_ = input_.size() > 0 ? Deadline(Clock::now()) : Deadline::never();
    if (input_.size() == 0 && !read_failure_) read_ahead();
  }

  std::string format_head(const Reply& reply, bool is_stream) const {
    const auto status = static_cast<unsigned>(reply.status);
    const std::string reason(http::obsolete_reason(http::int_to_status(status)));
    std::string head =
        fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\n", status, reason, reply.content_type);
    for (const auto& [name, value] : reply.headers) head += fmt::format("{}: {}\r\n", name, value);
    if (!is_stream) head += fmt::format("Content-Length: {}\r\n", reply.body.size());
    if (is_stream) head += "Cache-Control: no-cache\r\n";
    if (is_chunked_) head += "Transfer-Encoding: chunked\r\n";
    if (!keeps_alive_) head += "Connection: close\r\n";
    return head + "\r\n";
  }

  // What comes during a write goes out as one piece after it.
  void queue(std::string bytes) {
    if (queued_.empty()) {
      queued_ = std::move(bytes);
    } else {
      queued_ += bytes;
    }
    if (!is_writing_) write_more();
    recount();
  }

  void write_more() {
    if (writing_.empty()) writing_.swap(queued_);
    is_writing_ = true;
    writing_pace_.begin_wait();
    write_deadline_ = Deadline::after(options_.timeout);
    stream_.async_write_some(asio::buffer(writing_) + written_,
                             [self = shared_from_this()](ErrorCode error, size_t count) {
                               self->on_written(error, count);
                             });
  }

  void on_written(ErrorCode error, size_t count) {
    is_writing_ = false;
    writing_pace_.end_wait(count);
    write_deadline_ = Deadline::never();
    if (error || is_closed()) return close();
    written_ += count;
    if (written_ < writing_.size()) return write_more();
    std::string().swap(writing_);  // Clearing would keep a large reply's memory.
    written_ = 0;
    recount();
    if (!queued_.empty()) {
      write_more();
      return ExchangePtr(exchange_)->notify_writable();
    }
    writing_pace_ = {};
    if (std::exchange(is_reply_whole_, false)) end_exchange();
  }

  void end_exchange() {
    has_served_ = true;
    std::exchange(exchange_, nullptr)->end(/*was_delivered=*/true);
    if (keeps_alive_ && !read_failure_) return await_request();
    stop_sending();
  }

  void stop_sending() {
    is_ending_ = true;
    idle_since_ = Clock::now();
    write_deadline_ = Deadline::after(options_.timeout);
    const auto shut_down = [self = shared_from_this()](ErrorCode /*ignored*/) {
      ::shutdown(self->socket_.native_handle(), SHUT_WR);
      if (!self->is_reading_ahead_) self->discard_input();
    };
    stream_.has_tls() && parser_ ? stream_.end_tls(shut_down) : shut_down({});
  }

  // Closing with unread input would reset the connection, and the client could lose the reply.
  void discard_input() {
    is_reading_ahead_ = true;
    input_.clear();
    socket_.async_read_some(input_.prepare(parser_ && !parser_->is_done() ? kInputBytes : 1 << 10),
                            [self = shared_from_this()](ErrorCode error, size_t) {
                              error ? self->close() : self->discard_input();
                            });
    recount();
  }

  const ConnectionOptions& options_;
  Socket socket_;
  ClientStream stream_{socket_};
  std::string peer_;
  std::shared_ptr<Account> account_;
  LeasePtr memory_;  // Of the head and the buffers.
  LeasePtr tls_memory_;
  ExchangePtr exchange_;
  std::optional<Clock::time_point> idle_since_;
  bool keeps_alive_ = true;
  bool has_served_ = false;
  bool is_ending_ = false;
  Deadline departure_check_ = Deadline::never();

  boost::beast::flat_buffer input_{kInputBytes};
  std::optional<Parser> parser_;
  size_t head_bytes_ = 0;
  bool expects_continue_ = false;
  bool is_reading_ = false;        // A head or a body.
  bool is_reading_ahead_ = false;  // Whatever comes after one.
  Pace reading_pace_;
  Deadline read_deadline_ = Deadline::never();
  std::exception_ptr read_failure_;

  std::string queued_;
  std::string writing_;
  size_t written_ = 0;
  bool is_writing_ = false;
  Pace writing_pace_;
  bool is_chunked_ = false;
  bool is_reply_whole_ = false;
  Deadline write_deadline_ = Deadline::never();
};

}  // namespace

std::shared_ptr<Connection> Connection::start(EventLoop& loop, Fd socket,
                                              const ConnectionOptions& options) {
  const auto connection = std::make_shared<BeastConnection>(loop, std::move(socket), options);
  connection->open();
  return connection;
}

}  // namespace lockstep::server
