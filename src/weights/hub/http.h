#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/deadline.h"
#include "lockstep/error.h"

struct sockaddr;

namespace lockstep::weights {

/// The server could not be reached, or broke off. Another try may succeed.
class NetworkError : public ModelError {
 public:
  using ModelError::ModelError;
};

struct HttpResponse {
  long status = 0;
  int64_t retry_after_seconds = 0;  ///< From that header, be it a number or a date.
  std::map<std::string, std::string, std::less<>> headers;  ///< By their names in lower case.

  std::optional<std::string> header(std::string_view name) const;
};

/// One that a request, or a redirect of it, is about to make.
struct Connection {
  std::string host;                   ///< Of the URL.
  const sockaddr* address = nullptr;  ///< Of that host. Null if a proxy will connect to it.
};

/// Requests over one kept connection, with redirects. Throws NetworkError.
class HttpClient {
 public:
  /// Gets a successful body piece by piece, each with its offset in the whole file.
  using BodySink = std::function<void(int64_t offset, std::string_view bytes)>;

  /// `token`, if not empty, goes only to the scheme, host and port of `home_url`. No request
  /// goes on past `deadline`, however steadily the server sends.
  HttpClient(const std::string& home_url, std::string token,
             std::optional<Deadline> deadline = std::nullopt);

  /// `gate` is then asked before each connection, and refuses it by throwing.
  void set_gate(std::function<void(const Connection&)> gate) { gate_ = std::move(gate); }

  /// Follows redirects until one has the header `wanted`. Headers that start with "x-" carry over
  /// from hop to hop, since the hub describes a file in the redirect to its storage.
  HttpResponse head(const std::string& url, std::string_view wanted, long timeout_seconds);
  /// Asks for the bytes from `offset` on; a server may send all. The timeout is for silence.
  HttpResponse get(const std::string& url, int64_t offset, const BodySink& sink,
                   long timeout_seconds);

 private:
  struct Transfer;

  HttpResponse follow(std::string url, Transfer& transfer, std::string_view wanted);
  void perform(const std::string& url, Transfer& transfer);

  std::string home_origin_;
  std::string token_;
  std::optional<Deadline> deadline_;
  std::function<void(const Connection&)> gate_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

/// Percent-encodes all but the slashes and the characters that are safe in any URL.
std::string escape_url_path(std::string_view path);
std::string unescape_url(std::string_view text);

}  // namespace lockstep::weights
