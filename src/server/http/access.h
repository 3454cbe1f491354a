#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/http/request_head.h"

namespace lockstep::server {

enum class Access {
  kAnyone,
  kClient,   ///< Needs the key, if there is one.
  kControl,  ///< Changes the engine's state.
};

struct AccessRules {
  std::string api_key;
  bool enable_control = false;
  /// Networks such as 10.0.0.0/8, whose clients need no key. slime cannot send one.
  std::vector<std::string> trusted_clients;
};

/// Throws InvalidArgument.
void validate(const AccessRules& rules);
/// `peer` is the client's numeric address. Throws HttpError.
void check_access(const RequestHead& head, const std::string& peer, Access needed,
                  const AccessRules& rules);

/// Of a host name or a numeric address, which may be in brackets.
bool is_loopback(std::string_view host);

}  // namespace lockstep::server
