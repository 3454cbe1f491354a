#include "weights/hub/http.h"

#include <curl/curl.h>
#include <netdb.h>

#include <algorithm>
#include <exception>

#include "base/ascii.h"
#include "base/env.h"
#include "base/error.h"

namespace lockstep::weights {
namespace {

constexpr int kMaxRedirects = 10;
constexpr long kPartialContent = 206;

std::string part_of(const std::string& url, CURLUPart which) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parsed(curl_url(), curl_url_cleanup);
  curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0);
  char* text = nullptr;
  curl_url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT);
  const std::unique_ptr<char, decltype(&curl_free)> owner(text, curl_free);
  return text != nullptr ? text : "";
}

// Signed URLs carry credentials in their query, so messages name only the origin.
std::string origin_of(const std::string& url) {
  const std::string scheme = part_of(url, CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") {
    fail<ModelError>("{} is not an http or https address", url.substr(0, url.find('?')));
  }
  return fmt::format("{}://{}:{}", scheme, part_of(url, CURLUPART_HOST),
                     part_of(url, CURLUPART_PORT));
}

/// Shows a gate the address that libcurl is about to use, so that a name which resolves otherwise
/// each time gains nothing.
struct GatedSockets {
  const std::function<void(const Connection&)>& gate;
  const std::string& url;
  std::exception_ptr& failure;

  void install(CURL* curl) {
    curl_easy_setopt(curl, CURLOPT_OPENSOCKETFUNCTION, &GatedSockets::open);
    curl_easy_setopt(curl, CURLOPT_OPENSOCKETDATA, this);
    curl_easy_setopt(curl, CURLOPT_FORBID_REUSE, 1L);  // One to a proxy would serve any host.
  }

  static curl_socket_t open(void* data, curlsocktype /*purpose*/, curl_sockaddr* peer) {
    const auto& self = *static_cast<GatedSockets*>(data);
    try {
      // libcurl doesn't say whether it uses a proxy, but nothing else has another port than the
      // URL.
      char port[NI_MAXSERV] = "";
      ::getnameinfo(&peer->addr, peer->addrlen, nullptr, 0, port, sizeof port, NI_NUMERICSERV);
      const bool is_proxy =
          *port != '\0' && std::stoi(port) != std::stoi(part_of(self.url, CURLUPART_PORT));
      self.gate({part_of(self.url, CURLUPART_HOST), is_proxy ? nullptr : &peer->addr});
    } catch (...) {
      self.failure = std::current_exception();
      return CURL_SOCKET_BAD;
    }
    return ::socket(peer->family, peer->socktype | SOCK_CLOEXEC, peer->protocol);
  }
};

// libcurl itself reads the proxy variables, but none of these.
void trust_configured_authorities(CURL* curl) {
  for (const char* name : {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}) {
    if (const auto file = env(name)) {
      curl_easy_setopt(curl, CURLOPT_CAINFO, file->c_str());
      break;
    }
  }
  if (const auto folder = env("SSL_CERT_DIR")) {
    curl_easy_setopt(curl, CURLOPT_CAPATH, folder->c_str());
  }
}

CURL* new_handle() {
  static const CURLcode kInitialised = curl_global_init(CURL_GLOBAL_DEFAULT);
  CURL* curl = kInitialised == CURLE_OK ? curl_easy_init() : nullptr;
  if (curl == nullptr) fail<ModelError>("cannot start libcurl");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "lockstep");
  curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 256L << 10);
  trust_configured_authorities(curl);
  return curl;
}

}  // namespace

/// What libcurl's callbacks fill in.
struct HttpClient::Transfer {
  CURL* curl = nullptr;
  long timeout_seconds = 0;
  const BodySink* sink = nullptr;  // Null for HEAD.
  int64_t first_byte = 0;
  int64_t received = 0;
  HttpResponse response;
  std::exception_ptr failure;  // Exceptions must not pass through libcurl.

  static size_t on_header(char* data, size_t /*one*/, size_t size, void* self) {
    const std::string_view line(data, size);
    const size_t colon = line.find(':');
    const size_t begin = line.find_first_not_of(" \t\r\n", colon + 1);
    if (colon == std::string_view::npos || begin == std::string_view::npos) return size;
    const std::string name = lower_case(line.substr(0, colon));
    const std::string_view value = line.substr(begin, line.find_last_not_of(" \t\r\n") + 1 - begin);
    static_cast<Transfer*>(self)->response.headers.insert_or_assign(name, std::string(value));
    return size;
  }

  static size_t on_body(char* data, size_t /*one*/, size_t size, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    long status = 0;
    curl_easy_getinfo(transfer.curl, CURLINFO_RESPONSE_CODE, &status);
    if (status / 100 != 2) return size;
    const int64_t start = status == kPartialContent ? transfer.first_byte : 0;
    try {
      (*transfer.sink)(start + transfer.received, {data, size});
    } catch (...) {
      transfer.failure = std::current_exception();
      return 0;
    }
    transfer.received += static_cast<int64_t>(size);
    return size;
  }
};

std::optional<std::string> HttpResponse::header(std::string_view name) const {
  const auto found = headers.find(name);
  if (found == headers.end()) return std::nullopt;
  return found->second;
}

HttpClient::HttpClient(const std::string& home_url, std::string token,
                       std::optional<Deadline> deadline)
    : home_origin_(origin_of(home_url)),
      token_(std::move(token)),
      deadline_(deadline),
      curl_(new_handle(), curl_easy_cleanup) {}

HttpResponse HttpClient::head(const std::string& url, std::string_view wanted,
                              long timeout_seconds) {
  Transfer transfer{curl_.get(), timeout_seconds};
  return follow(url, transfer, wanted);
}

HttpResponse HttpClient::get(const std::string& url, int64_t offset, const BodySink& sink,
                             long timeout_seconds) {
  Transfer transfer{curl_.get(), timeout_seconds, &sink, offset};
  return follow(url, transfer, "");
}

HttpResponse HttpClient::follow(std::string url, Transfer& transfer, std::string_view wanted) {
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    perform(url, transfer);
    char* next = nullptr;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &next);
    if (next == nullptr || transfer.response.header(wanted)) return transfer.response;
    url = next;
    std::erase_if(transfer.response.headers,
                  [](const auto& header) { return !header.first.starts_with("x-"); });
  }
  fail<ModelError>("{} redirects more than {} times", home_origin_, kMaxRedirects);
}

void HttpClient::perform(const std::string& url, Transfer& transfer) {
  CURL* curl = curl_.get();
  const std::string origin = origin_of(url);
  const bool is_head = transfer.sink == nullptr;
  const std::string range = fmt::format("{}-", transfer.first_byte);
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(nullptr, curl_slist_free_all);
  if (origin == home_origin_ && !token_.empty()) {
    headers.reset(curl_slist_append(nullptr, ("Authorization: Bearer " + token_).c_str()));
  }
  long limit_ms = is_head ? transfer.timeout_seconds * 1000 : 0;  // 0 is no limit.
  if (deadline_) limit_ms = std::max(deadline_->poll_timeout(), 1);
  char cause[CURL_ERROR_SIZE] = "";
  GatedSockets sockets{gate_, url, transfer.failure};
  if (gate_) sockets.install(curl);

  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, is_head ? CURLOPT_NOBODY : CURLOPT_HTTPGET, 1L);
  curl_easy_setopt(curl, CURLOPT_RANGE, transfer.first_byte > 0 ? range.c_str() : nullptr);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, limit_ms);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, transfer.timeout_seconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, transfer.timeout_seconds);
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, &Transfer::on_header);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &Transfer::on_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, cause);
  const CURLcode code = curl_easy_perform(curl);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, nullptr);

  if (transfer.failure) std::rethrow_exception(transfer.failure);
  if (code != CURLE_OK) {
    fail<NetworkError>("{}: {}", origin, *cause != '\0' ? cause : curl_easy_strerror(code));
  }
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &transfer.response.status);
  curl_off_t retry_after = 0;
  curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &retry_after);
  transfer.response.retry_after_seconds = retry_after;
}

std::string escape_url_path(std::string_view path) {
  std::string escaped;
  for (const unsigned char c : path) {
    const bool safe = (c < 0x80 && std::isalnum(c) != 0) ||
                      std::string_view("/-._~").find(static_cast<char>(c)) != std::string::npos;
    escaped += safe ? std::string(1, static_cast<char>(c)) : fmt::format("%{:02X}", c);
  }
  return escaped;
}

std::string unescape_url(std::string_view text) {
  if (text.empty()) return {};  // libcurl would look for a terminator.
  int size = 0;
  const std::unique_ptr<char, decltype(&curl_free)> plain(
      curl_easy_unescape(nullptr, text.data(), static_cast<int>(text.size()), &size), curl_free);
  if (!plain) fail("libcurl cannot decode a URL of {} bytes", text.size());
  return {plain.get(), static_cast<size_t>(size)};
}

}  // namespace lockstep::weights
