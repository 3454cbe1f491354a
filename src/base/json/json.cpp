#include "base/json/json.h"

#include <clocale>
#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "base/os/file.h"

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

bool Json::is_long_integer() const {
  const Numeral* numeral = std::get_if<Numeral>(&value_);
  return numeral != nullptr && numeral->text.find_first_not_of("-0123456789") == std::string::npos;
}

int64_t Json::as_int() const {
  constexpr double kLargestExact = 0x1p53;
  if (is_number() && !is_int()) {
    const double real = nearest_double();
    if (std::abs(real) <= kLargestExact && real == std::trunc(real)) {
      return static_cast<int64_t>(real);
    }
  }
  return expect<int64_t>(is_long_integer() ? "an integer below 2^63" : "an integer");
}

double Json::as_double() const {
  const double real = nearest_double();
  if (holds<Numeral>() && !std::isfinite(real)) {
    fail<InvalidArgument>("expected a finite number, not {}", excerpt());
  }
  return real;
}

double Json::nearest_double() const {
  if (is_int()) return static_cast<double>(std::get<int64_t>(value_));
  if (!holds<Numeral>()) return expect<double>("a number");
  // Unlike std::from_chars, it rounds what is out of range to infinity or 0.
  static auto* const plain_locale = ::newlocale(LC_ALL_MASK, "C", nullptr);
  return ::strtod_l(std::get<Numeral>(value_).text.c_str(), nullptr, plain_locale);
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

bool Json::operator==(const Json& other) const {
  const auto is_real = [](const Json& json) {
    return json.is_number() && !json.is_int() && !json.is_long_integer();
  };
  if (value_ == other.value_) return true;
  return is_real(*this) && is_real(other) && nearest_double() == other.nearest_double();
}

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
