#pragma once

#include <cmath>
#include <map>
#include <type_traits>

#include "base/json/json.h"
#include "fields/enum_names.h"
#include "fields/structured_outputs.h"

/// The value of any row, as files and messages show it.
namespace lockstep::fields {

template <typename T>
Json json_value(const T& value) {
  if constexpr (std::is_enum_v<T>) {
    return name_of(value);
  } else {
    return value;
  }
}

template <typename T>
Json json_value(const std::optional<T>& value) {
  return value ? json_value(*value) : Json();
}

inline Json json_value(const StructuredOutputs& wanted) { return to_json(wanted); }

inline Json json_value(const std::map<std::string, std::string>& entries) {
  return Json::Object(entries.begin(), entries.end());
}

inline Json json_value(const std::map<TokenId, double>& biases) {
  Json::Object object;
  for (const auto& [token, bias] : biases) {
    // As a number, an infinity would be read back as null.
    object.emplace_back(std::to_string(token), std::isinf(bias) ? Json("-inf") : Json(bias));
  }
  return object;
}

}  // namespace lockstep::fields
