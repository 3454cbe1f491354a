#pragma once

#include <string>
#include <string_view>

namespace lockstep {

/// For the names in protocols. Unlike std::tolower, it does not depend on the locale.
inline std::string lower_case(std::string_view ascii) {
  std::string lower(ascii);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

}  // namespace lockstep
