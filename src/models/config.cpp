#include "models/config.h"

#include <algorithm>
#include <functional>

#include "base/error.h"

namespace lockstep::models {
namespace {

template <typename T, typename Convert>
T read(const Json& object, std::string_view key, const std::optional<T>& fallback,
       const Convert& convert) {
  const Json& value = object[key];
  if (value.is_null() && fallback) return *fallback;
  if (value.is_null()) fail<InvalidArgument>("{} is missing", key);
  try {
    return std::invoke(convert, value);
  } catch (const InvalidArgument& error) {
    fail<InvalidArgument>("{}: {}", key, error.what());
  }
}

template <typename T, typename Convert>
std::vector<T> read_list(const Json& object, std::string_view key, const Convert& convert) {
  return read<std::vector<T>>(object, key, std::vector<T>(), [&](const Json& value) {
    std::vector<T> items;
    for (const Json& item : value.is_array() ? value.as_array() : Json::Array{value}) {
      items.push_back(std::invoke(convert, item));
    }
    return items;
  });
}

}  // namespace

bool Config::is_set_to_null(std::string_view key) const {
  return !has(key) && std::ranges::any_of(object_.as_object(),
                                          [&](const auto& field) { return field.first == key; });
}

Config Config::section(std::string_view key) const {
  return read<Config>(object_, key, std::nullopt, [](const Json& value) {
    value.as_object();
    return Config(value);
  });
}

int Config::size(std::string_view key, std::optional<int> fallback, int limit) const {
  return integer(key, fallback, 1, limit);
}

int Config::count(std::string_view key, int fallback, int limit) const {
  return integer(key, fallback, 0, limit);
}

int Config::integer(std::string_view key, std::optional<int> fallback, int least, int most) const {
  return read(object_, key, fallback, [=](const Json& value) {
    const int64_t number = value.as_int();
    if (number < least || number > most)
      fail<InvalidArgument>("{} is not from {} to {}", number, least, most);
    return static_cast<int>(number);
  });
}

double Config::non_negative(std::string_view key, double fallback) const {
  return read<double>(object_, key, fallback, [](const Json& value) {
    if (value.as_double() < 0) fail<InvalidArgument>("{} is negative", value.excerpt());
    return value.as_double();
  });
}

double Config::positive(std::string_view key, std::optional<double> fallback) const {
  return read(object_, key, fallback, [](const Json& value) {
    if (value.as_double() <= 0) fail<InvalidArgument>("{} is not positive", value.excerpt());
    return value.as_double();
  });
}

bool Config::flag(std::string_view key, bool fallback) const {
  return read<bool>(object_, key, fallback, &Json::as_bool);
}

std::string Config::text(std::string_view key, const std::string& fallback) const {
  return read<std::string>(object_, key, fallback, &Json::as_string);
}

std::vector<int64_t> Config::integers(std::string_view key) const {
  return read_list<int64_t>(object_, key, &Json::as_int);
}

std::vector<std::string> Config::texts(std::string_view key) const {
  return read_list<std::string>(object_, key, &Json::as_string);
}

}  // namespace lockstep::models
