#include "base/json.h"

#include <cmath>

#include "base/error.h"
#include "base/file.h"

namespace lockstep {

template <typename T>
const T& Json::expect(std::string_view what) const {
  if (!holds<T>()) fail<InvalidArgument>("expected {}, not {}", what, excerpt());
  return std::get<T>(value_);
}

bool Json::as_bool() const { return expect<bool>("true or false"); }
const std::string& Json::as_string() const { return expect<std::string>("a string"); }
const Json::Array& Json::as_array() const { return expect<Array>("a list"); }
const Json::Object& Json::as_object() const { return expect<Object>("an object"); }

int64_t Json::as_int() const {
  constexpr double kLargestExact = 0x1p53;
  const double* real = std::get_if<double>(&value_);
  if (real != nullptr && std::abs(*real) <= kLargestExact && *real == std::trunc(*real)) {
    return static_cast<int64_t>(*real);
  }
  return expect<int64_t>(holds<uint64_t>() ? "an integer below 2^63" : "an integer");
}

double Json::as_double() const {
  if (is_int()) return static_cast<double>(std::get<int64_t>(value_));
  if (holds<uint64_t>()) return static_cast<double>(std::get<uint64_t>(value_));
  return expect<double>("a number");
}

const Json* Json::find(std::string_view key) const {
  const Object& members = as_object();
  for (auto member = members.rbegin(); member != members.rend(); ++member) {
    if (member->first == key) return &member->second;
  }
  return nullptr;
}

const Json& Json::operator[](std::string_view key) const {
  static const Json kNull;
  const Json* member = find(key);
  return member != nullptr ? *member : kNull;
}

const Json& Json::at(std::string_view key) const {
  const Json* member = find(key);
  if (member == nullptr) fail<InvalidArgument>("\"{}\" is missing", key);
  return *member;
}

void Json::set(std::string_view key, Json value) {
  if (const Json* member = find(key)) {
    *const_cast<Json*>(member) = std::move(value);
  } else {
    std::get<Object>(value_).emplace_back(key, std::move(value));
  }
}

std::string Json::excerpt() const {
  constexpr size_t kLength = 60;
  std::string text = dump();
  if (text.size() <= kLength) return text;
  size_t cut = kLength;
  while ((text[cut] & 0xC0) == 0x80) --cut;  // Not inside a character.
  return text.substr(0, cut) + "...";
}

bool Json::operator==(const Json&) const = default;

std::optional<Json> read_model_json(const std::filesystem::path& path) {
  try {
    const std::optional<std::string> text = read_file(path);
    if (!text) return std::nullopt;
    return Json::parse(*text);
  } catch (const InvalidArgument& error) {
    fail<ModelError>("{}: {}", path.string(), error.what());
  } catch (const Error& error) {
    throw ModelError(error.what());
  }
}

}  // namespace lockstep
