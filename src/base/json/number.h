#pragma once

#include <charconv>
#include <concepts>
#include <string_view>

#include "base/error.h"
#include "base/json/json.h"

namespace lockstep {

/// A decimal number that is the whole of `text`. Throws InvalidArgument.
template <typename T>
T parse_number(std::string_view text) {
  T value{};
  const char* begin = text.data();
  const char* end = begin + text.size();
  const auto [stop, error] = std::from_chars(begin, end, value);
  if (error == std::errc::result_out_of_range) {
    fail<InvalidArgument>("{} is out of range", Json(text).excerpt());
  }
  if (error != std::errc() || stop != end) {
    fail<InvalidArgument>("expected {}, not {}", std::integral<T> ? "an integer" : "a number",
                          Json(text).excerpt());
  }
  return value;
}

}  // namespace lockstep
