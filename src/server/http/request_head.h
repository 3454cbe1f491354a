#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace lockstep::server {

struct RequestHead {
  std::string method;
  std::string target;
  std::map<std::string, std::string> headers;  ///< By their names in lower case.
  std::optional<uint64_t> content_length;

  /// Empty if there is none.
  std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }
};

}  // namespace lockstep::server
