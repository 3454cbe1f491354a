#pragma once

#include <map>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "base/json/number.h"
#include "fields/enum_names.h"

/// Reads the value of a flag. CLI11 would read "010" as 8 and "" as 0, and split "[a,b]".
namespace lockstep::cli {

/// Each replaces a value, or adds to a list. They throw InvalidArgument.
template <typename T>
void parse_into(const std::string& text, T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    value = parse_number<T>(text);
  } else if constexpr (std::is_enum_v<T>) {
    const std::optional<T> choice = find_named<T>(text);
    if (!choice) fail<InvalidArgument>("expected {}, not \"{}\"", join_names<T>("|"), text);
    value = *choice;
  } else {
    value = text;
  }
}

template <typename T>
void parse_into(const std::string& text, std::optional<T>& value) {
  parse_into(text, value.emplace());
}

template <typename T>
void parse_into(const std::string& text, std::vector<T>& list) {
  parse_into(text, list.emplace_back());
}

/// 1,2 or [1, 2]
void parse_into(const std::string& text, std::vector<TokenId>& tokens);
/// 1:-5,2:0.5 or {"1": -5, "2": 0.5}
void parse_into(const std::string& text, std::map<TokenId, double>& biases);
/// {"regex": "a+"}
void parse_into(const std::string& text, StructuredOutputs& wanted);
/// NAME=PATH
void parse_into(const std::string& text, std::map<std::string, std::string>& paths);

/// What --help calls a value of this type.
template <typename T>
std::string placeholder_of(const T& /*value*/) {
  if constexpr (std::is_enum_v<T>) return join_names<T>("|");
  if (std::is_same_v<T, std::vector<TokenId>>) return "ID,...";
  if (std::is_same_v<T, std::map<TokenId, double>>) return "ID:BIAS,...";
  if (std::is_same_v<T, std::map<std::string, std::string>>) return "NAME=PATH...";
  if (std::is_integral_v<T>) return "N";
  return std::is_floating_point_v<T> ? "X" : "TEXT";
}

template <typename T>
std::string placeholder_of(const std::optional<T>& /*value*/) {
  return placeholder_of(T());
}

/// How --help shows a default. It is empty for a list, and for a value that is off or unset.
template <typename T>
std::string default_text(const T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return value ? "on" : "";
  } else if constexpr (std::is_enum_v<T>) {
    return std::string(name_of(value));
  } else if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
    return fmt::format("{}", value);
  } else {
    return "";
  }
}

}  // namespace lockstep::cli
