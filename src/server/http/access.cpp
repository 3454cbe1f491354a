#include "server/http/access.h"

#include <arpa/inet.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "base/ascii.h"
#include "base/error.h"
#include "protocol/requests/http_error.h"

namespace lockstep::server {
namespace {

// Its time depends on the key's length alone, and so tells nothing of how close a guess was.
bool is_key(std::string_view guess, std::string_view key) {
  size_t difference = guess.size() ^ key.size();
  for (size_t i = 0; i < key.size(); ++i) {
    difference |= static_cast<unsigned char>(key[i] ^ (i < guess.size() ? guess[i] : 0));
  }
  return difference == 0;
}

void check_key(const RequestHead& head, std::string_view key) {
  constexpr std::string_view kScheme = "bearer ";
  const std::string given = head.header("authorization");
  if (!lower_case(given).starts_with(kScheme)) {
    throw protocol::HttpError(protocol::Status::kUnauthorized,
                              "send the API key as `Authorization: Bearer KEY`");
  }
  if (!is_key(given.substr(kScheme.size()), key)) {
    throw protocol::HttpError(protocol::Status::kUnauthorized, "the API key is wrong");
  }
}

// Browsers put Origin on every POST and PUT. The rest is for GET, and for old browsers' forms.
bool may_be_from_a_page(const RequestHead& head, Access needed) {
  if (head.headers.contains("origin") || head.headers.contains("referer")) return true;
  const std::string site = head.header("sec-fetch-site");
  if (needed != Access::kControl) return !site.empty() && site != "none";  // The address bar.
  const std::string type = lower_case(head.header("content-type"));
  return !site.empty() || type.starts_with("text/plain") || type.starts_with("multipart/form-data");
}

// A page can have its own name resolve to loopback, but cannot hide that name.
void check_host(const RequestHead& head) {
  const std::string authority = head.header("host");
  const std::string host =
      authority.ends_with(']') ? authority : authority.substr(0, authority.rfind(':'));
  if (host.empty() || is_loopback(host)) return;
  throw protocol::HttpError(
      protocol::Status::kForbidden,
      "without --api-key, control routes answer only to a loopback name as Host");
}

// In IPv6's form, which is also how a socket on :: shows an IPv4 client.
struct Network {
  static constexpr int kBits = 128;

  static std::optional<Network> parse(const std::string& text) {
    const size_t slash = std::min(text.find('/'), text.size());
    const bool is_v4 = text.find(':') == std::string::npos;
    const std::string host = (is_v4 ? "::ffff:" : "") + text.substr(0, slash);
    Network network;
    if (::inet_pton(AF_INET6, host.c_str(), &network.address) != 1) return std::nullopt;
    if (slash == text.size()) return network;
    uint8_t bits = 0;
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data() + slash + 1, end, bits);
    network.bits = bits + (is_v4 ? kBits - 32 : 0);
    if (error != std::errc() || stop != end || network.bits > kBits) return std::nullopt;
    return network;
  }

  bool contains(const in6_addr& other) const {
    for (int bit = 0; bit < bits; ++bit) {
      if (((address.s6_addr[bit / 8] ^ other.s6_addr[bit / 8]) & (0x80 >> bit % 8)) != 0)
        return false;
    }
    return true;
  }

  in6_addr address{};
  int bits = kBits;
};

bool is_trusted(const std::string& peer, const AccessRules& rules) {
  return std::ranges::any_of(rules.trusted_clients, [&](const std::string& network) {
    const std::optional<Network> client = Network::parse(peer);
    return client && Network::parse(network)->contains(client->address);
  });
}

}  // namespace

void validate(const AccessRules& rules) {
  for (const std::string& network : rules.trusted_clients) {
    if (Network::parse(network)) continue;
    fail<InvalidArgument>("--trusted-clients takes addresses such as 10.0.0.0/8, not \"{}\"",
                          network);
  }
  if (!rules.trusted_clients.empty() && rules.api_key.empty())
    fail<InvalidArgument>("--trusted-clients needs --api-key, which keeps the other clients out");
}

void check_access(const RequestHead& head, const std::string& peer, Access needed,
                  const AccessRules& rules) {
  if (needed == Access::kAnyone) return;
  if (!rules.api_key.empty() && !is_trusted(peer, rules)) check_key(head, rules.api_key);
  if (may_be_from_a_page(head, needed)) {
    throw protocol::HttpError(
        protocol::Status::kForbidden,
        "requests that a web page could have sent are refused: send no Origin or "
        "Referer, and send JSON as application/json");
  }
  if (needed != Access::kControl) return;
  if (!rules.enable_control) {
    throw protocol::HttpError(protocol::Status::kForbidden,
                              "this route needs a server started with --enable-control");
  }
  if (rules.api_key.empty()) check_host(head);
}

bool is_loopback(std::string_view host) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const std::string name = lower_case(host);
  in_addr v4{};
  in6_addr v6{};
  if (::inet_pton(AF_INET, name.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  if (::inet_pton(AF_INET6, name.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return name == "localhost";
}

}  // namespace lockstep::server
