#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace lockstep {

/// An environment variable. An empty one counts as unset.
inline std::optional<std::string> env(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace lockstep
