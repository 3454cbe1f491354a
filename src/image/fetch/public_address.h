#pragma once

#include <string>

struct sockaddr;

namespace lockstep::image {

/// Whether it belongs to the open internet: it is not loopback, private, link-local (as a cloud's
/// metadata is), shared, multicast or reserved.
bool is_public(const sockaddr& address);

/// Looks up a name or reads a number. False for a name that this host cannot resolve.
bool has_private_address(const std::string& host);

}  // namespace lockstep::image
