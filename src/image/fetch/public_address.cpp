#include "image/fetch/public_address.h"

#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>

namespace lockstep::image {
namespace {

struct Network {
  std::array<uint8_t, 16> start;
  int prefix_bits;

  bool holds(const uint8_t* address) const {
    for (int bit = 0; bit < prefix_bits; ++bit) {
      if (((address[bit / 8] ^ start[bit / 8]) & (0x80 >> bit % 8)) != 0) return false;
    }
    return true;
  }
};

// From IANA's registries of special-purpose addresses.
constexpr Network kSpecialV4[] = {
    {{0}, 8},         {{10}, 8},       {{100, 64}, 10},      {{127}, 8},
    {{169, 254}, 16}, {{172, 16}, 12}, {{192, 0, 0}, 24},    {{192, 0, 2}, 24},
    {{192, 168}, 16}, {{198, 18}, 15}, {{198, 51, 100}, 24}, {{203, 0, 113}, 24},
    {{224}, 3}};
constexpr Network kGlobalV6 = {{0x20}, 3};
constexpr Network kSpecialV6[] = {
    {{0x20, 0x01}, 23}, {{0x20, 0x01, 0x0d, 0xb8}, 32}, {{0x20, 0x02}, 16}, {{0x3f, 0xff}, 20}};
// These end in an IPv4 address, and lead there: the mapped ones, and NAT64's.
constexpr Network kV4InV6[] = {{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}, 96},
                               {{0, 0x64, 0xff, 0x9b}, 96}};

bool is_in(const auto& networks, const uint8_t* address) {
  return std::ranges::any_of(networks, [&](const Network& one) { return one.holds(address); });
}

}  // namespace

bool is_public(const sockaddr& address) {
  if (address.sa_family == AF_INET) {
    const in_addr& v4 = reinterpret_cast<const sockaddr_in&>(address).sin_addr;
    return !is_in(kSpecialV4, reinterpret_cast<const uint8_t*>(&v4));
  }
  if (address.sa_family != AF_INET6) return false;
  const uint8_t* v6 = reinterpret_cast<const sockaddr_in6&>(address).sin6_addr.s6_addr;
  if (is_in(kV4InV6, v6)) return !is_in(kSpecialV4, v6 + 12);
  return kGlobalV6.holds(v6) && !is_in(kSpecialV6, v6);
}

bool has_private_address(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0) return false;
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(found, ::freeaddrinfo);
  for (; found != nullptr; found = found->ai_next) {
    if (!is_public(*found->ai_addr)) return true;
  }
  return false;
}

}  // namespace lockstep::image
