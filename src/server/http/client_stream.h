#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <sys/socket.h>

#include <functional>
#include <optional>

#include "server/http/tls.h"

namespace lockstep::server {

/// A client's socket, with or without TLS, as a stream that Beast can read. Whoever waits for one
/// of its operations must keep it alive.
class ClientStream {
 public:
  using executor_type = boost::asio::io_context::executor_type;
  using Socket = boost::asio::basic_stream_socket<boost::asio::ip::tcp, executor_type>;
  using Done = std::function<void(boost::system::error_code)>;

  /// At most what TLS holds for a client. Asio and OpenSSL each have a record's room for both
  /// directions. A handshake also holds the client's certificates and its hello, of up to 128 KiB.
  static constexpr int64_t kTlsBytes = 96 << 10;
  static constexpr int64_t kFurtherHandshakeBytes = 288 << 10;

  explicit ClientStream(Socket& socket) : socket_(socket) {}

  executor_type get_executor() { return socket_.get_executor(); }
  bool has_tls() const { return tls_.has_value(); }

  /// Whether the first byte, which has come, begins a handshake. Nothing if the client has left.
  std::optional<bool> begins_with_tls() {
    char first = 0;
    if (::recv(socket_.native_handle(), &first, 1, MSG_PEEK | MSG_DONTWAIT) != 1) return {};
    return first == SSL3_RT_HANDSHAKE;
  }

  void start_tls(TlsContext& context, Done done) {
    tls_.emplace(socket_, context);
    tls_->async_handshake(boost::asio::ssl::stream_base::server, std::move(done));
  }

  /// Tells the client that nothing was cut off, and does not wait for it to say the same.
  void end_tls(Done done) {
    ::SSL_set_shutdown(tls_->native_handle(), SSL_RECEIVED_SHUTDOWN);
    tls_->async_shutdown(std::move(done));
  }

  template <typename Buffers, typename Handler>
  void async_read_some(const Buffers& buffers, Handler&& handler) {
    if (tls_) return tls_->async_read_some(buffers, std::forward<Handler>(handler));
    socket_.async_read_some(buffers, std::forward<Handler>(handler));
  }

  template <typename Buffers, typename Handler>
  void async_write_some(const Buffers& buffers, Handler&& handler) {
    if (tls_) return tls_->async_write_some(buffers, std::forward<Handler>(handler));
    socket_.async_write_some(buffers, std::forward<Handler>(handler));
  }

 private:
  Socket& socket_;
  std::optional<boost::asio::ssl::stream<Socket&>> tls_;
};

}  // namespace lockstep::server
