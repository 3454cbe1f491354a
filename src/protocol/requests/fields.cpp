#include "protocol/requests/fields.h"

#include <algorithm>
#include <numeric>

#include "fields/sampling_fields.h"
#include "fields/structured_outputs.h"

namespace lockstep::protocol {
namespace {

const Json& empty_object() {
  static const Json kEmpty = Json::Object{};
  return kEmpty;
}

// Levenshtein's.
size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

std::string hint_for_typo(std::string_view key, const std::set<std::string, std::less<>>& known) {
  constexpr size_t kMostSlips = 2;
  for (const std::string& name : known) {
    if (key.size() > name.size() + kMostSlips) continue;
    if (edit_distance(key, name) <= std::min(kMostSlips, name.size() / 4))
      return fmt::format("; did you mean {}?", name);
  }
  return "";
}

}  // namespace

bool to_flag(const Json& value) {
  return value == Json(1) || (value != Json(0) && value.as_bool());
}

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
  return read(key, to_flag).value_or(fallback);
}

std::optional<int> Fields::integer(std::string_view key) { return read(key, to_int); }

std::optional<int64_t> Fields::long_integer(std::string_view key) {
  return read(key, [](const Json& value) { return value.as_int(); });
}

std::optional<std::string> Fields::text(std::string_view key) {
  return read(key, [](const Json& value) { return value.as_string(); });
}

void Fields::sampling(SamplingParams& params, std::initializer_list<std::string_view> others) {
  fields::for_each_row(fields::kSamplingFields, params, [&](const auto& row, auto& /*value*/) {
    if (std::ranges::count(others, row.name) > 0) return;
    under_key(row.name, [&] { set_sampling_field(params, row.name, take(row.name)); });
  });
  read_structure_aliases([this](std::string_view key) -> const Json& { return take(key); },
                         params.structured_outputs);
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
    fail<InvalidArgument>("the field {} is not supported{}", Json(key).excerpt(),
                          hint_for_typo(key, taken_));
  }
}

}  // namespace lockstep::protocol
