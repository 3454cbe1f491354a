#include "server/protocol/fields.h"

#include <algorithm>

namespace lockstep::server {
namespace {

const Json& empty_object() {
  static const Json kEmpty = Json::Object{};
  return kEmpty;
}

}  // namespace

Fields::Fields(const Json& object) : object_(object.is_null() ? empty_object() : object) {}

const Json& Fields::take(std::string_view key) {
  taken_.emplace(key);
  return object_[key];
}

const Json& Fields::take_either(std::string_view key, std::string_view other_key) {
  const Json& value = take(key);
  const Json& other = take(other_key);
  if (!value.is_null() && !other.is_null() && value != other) {
    fail<InvalidArgument>("{} and {} mean the same, but differ", key, other_key);
  }
  return value.is_null() ? other : value;
}

const Json& Fields::require(std::string_view key) {
  const Json& value = take(key);
  if (value.is_null()) fail<InvalidArgument>("{} is missing", key);
  return value;
}

bool Fields::flag(std::string_view key, bool fallback) {
  const auto to_bool = [](const Json& value) {
    return value == Json(1) || (value != Json(0) && value.as_bool());
  };
  return read(key, to_bool).value_or(fallback);
}

std::optional<int> Fields::integer(std::string_view key) { return read(key, to_int); }

std::optional<std::string> Fields::text(std::string_view key) {
  return read(key, [](const Json& value) { return value.as_string(); });
}

void Fields::skip(std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) taken_.emplace(key);
}

void Fields::allow_neutral(const Json& neutral_values) {
  for (const auto& [key, values] : neutral_values.as_object()) {
    const Json& given = take(key);
    const Json::Array& neutral = values.as_array();
    if (given.is_null() || std::ranges::find(neutral, given) != neutral.end()) continue;
    fail<InvalidArgument>("{} is not supported; it may only be {}, not {}", key,
                          neutral.front().dump(), given.excerpt());
  }
}

void Fields::refuse_others() const {
  for (const auto& [key, value] : object_.as_object()) {
    if (value.is_null() || taken_.contains(key)) continue;
    fail<InvalidArgument>("the field {} is not supported", Json(key).excerpt());
  }
}

}  // namespace lockstep::server
