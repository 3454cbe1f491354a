#include "models/common/config.h"

#include <algorithm>
#include <functional>
#include <set>

#include "base/error.h"

namespace lockstep::models {
namespace {

template <typename Body>
auto naming(std::string_view key, const Body& body) {
  try {
    return body();
  } catch (const InvalidArgument& error) {
    fail<InvalidArgument>("{}: {}", key, error.what());
  }
}

}  // namespace

struct Config::Reading {
  std::map<std::string, const Json*> sections;  // By prefix.
  std::set<const Json*> values;
  Settings settings;
};

Config::Config(const Json& object) : Config(object, std::make_shared<Reading>(), "") {}

Config::Config(const Json& object, std::shared_ptr<Reading> reading, std::string prefix)
    : object_(object), reading_(std::move(reading)), prefix_(std::move(prefix)) {
  reading_->sections[prefix_] = &object;
}

template <typename T, typename Convert>
T Config::read(std::string_view key, const std::optional<T>& fallback,
               const Convert& convert) const {
  const Json& value = object_[key];
  if (value.is_null() && !fallback) fail<InvalidArgument>("{} is missing", key);
  reading_->values.insert(&value);
  T result =
      value.is_null() ? *fallback : naming(key, [&]() -> T { return std::invoke(convert, value); });
  record(key, result);
  return result;
}

template <typename T, typename Convert>
std::vector<T> Config::read_list(std::string_view key, const Convert& convert) const {
  return read<std::vector<T>>(key, std::vector<T>(), [&](const Json& value) {
    std::vector<T> items;
    for (const Json& item : value.is_array() ? value.as_array() : Json::Array{value}) {
      items.push_back(std::invoke(convert, item));
    }
    return items;
  });
}

bool Config::is_set_to_null(std::string_view key) const {
  return !has(key) && std::ranges::any_of(object_.as_object(),
                                          [&](const auto& field) { return field.first == key; });
}

Config Config::section(std::string_view key) const {
  if (!has(key)) fail<InvalidArgument>("{} is missing", key);
  return optional_section(key, key);
}

Config Config::optional_section(std::string_view key, std::string_view name) const {
  static const Json kEmpty = Json::Object();
  const Json& value = has(key) ? object_[key] : kEmpty;
  naming(key, [&] { value.as_object(); });
  reading_->values.insert(&value);
  return {value, reading_, fmt::format("{}{}.", prefix_, name)};
}

Config Config::default_section(const Json& object, std::string_view name) const {
  return {object, reading_, fmt::format("{}{}.", prefix_, name)};
}

Config Config::with_flag(std::string key, bool value) const {
  Config view = *this;
  view.fixed_flags_[std::move(key)] = value;
  return view;
}

Config Config::unrecorded() const {
  Config view = *this;
  view.records_ = false;
  return view;
}

int Config::size(std::string_view key, std::optional<int> fallback, int limit) const {
  return integer(key, fallback, 1, limit);
}

int Config::count(std::string_view key, int fallback, int limit) const {
  return integer(key, fallback, 0, limit);
}

int Config::integer(std::string_view key, std::optional<int> fallback, int least, int most) const {
  return read(key, fallback, [=](const Json& value) {
    const int64_t number = value.as_int();
    if (number < least || number > most)
      fail<InvalidArgument>("{} is not from {} to {}", number, least, most);
    return static_cast<int>(number);
  });
}

double Config::non_negative(std::string_view key, double fallback) const {
  return read<double>(key, fallback, [](const Json& value) {
    if (value.as_double() < 0) fail<InvalidArgument>("{} is negative", value.excerpt());
    return value.as_double();
  });
}

double Config::positive(std::string_view key, std::optional<double> fallback) const {
  return read(key, fallback, [](const Json& value) {
    if (value.as_double() <= 0) fail<InvalidArgument>("{} is not positive", value.excerpt());
    return value.as_double();
  });
}

bool Config::flag(std::string_view key, bool fallback) const {
  const bool given = read<bool>(key, fallback, &Json::as_bool);
  const auto fixed = fixed_flags_.find(key);
  if (fixed == fixed_flags_.end()) return given;
  record(key, fixed->second);
  return fixed->second;
}

std::string Config::text(std::string_view key, const std::string& fallback) const {
  return read<std::string>(key, fallback, &Json::as_string);
}

std::vector<int64_t> Config::integers(std::string_view key) const {
  return read_list<int64_t>(key, &Json::as_int);
}

std::vector<double> Config::numbers(std::string_view key) const {
  return read_list<double>(key, &Json::as_double);
}

std::vector<std::string> Config::texts(std::string_view key) const {
  return read_list<std::string>(key, &Json::as_string);
}

void Config::record(std::string_view name, const Json& value) const {
  if (records_) reading_->settings[prefix_ + std::string(name)] = value.dump();
}

const Config::Settings& Config::settings() const { return reading_->settings; }

std::vector<Config::UnreadKey> Config::unread_keys() const {
  std::vector<UnreadKey> keys;
  for (const auto& [prefix, section] : reading_->sections) {
    for (const auto& member : section->as_object()) {
      const Json& value = (*section)[member.first];  // Of two with one key, the last counts.
      if (!value.is_null() && !reading_->values.contains(&value))
        keys.push_back({*section, prefix, member.first});
    }
  }
  return keys;
}

}  // namespace lockstep::models
