#include "text/jinja/value.h"

#include <algorithm>
#include <unordered_map>

#include "base/error.h"
#include "text/unicode/utf8.h"

namespace lockstep::text::jinja {
namespace {

// Values are compared, printed and destroyed recursively.
constexpr int kMaxDepth = 2 * Json::kMaxDepth;

Dict dict_from_json(const Json::Object& members) {
  Dict entries;
  std::unordered_map<std::string_view, size_t> places;
  for (const auto& [key, member] : members) {
    const auto [place, is_new] = places.try_emplace(key, entries.size());
    if (is_new) entries.emplace_back(key, Value());
    entries[place->second].second = Value::from_json(member);
  }
  return entries;
}

// "-0.01250e3" gives "125".
std::string significant_digits(std::string_view number) {
  std::string digits(number.substr(0, number.find_first_of("eE")));
  std::erase_if(digits, [](char c) { return c < '0' || c > '9'; });
  digits.erase(digits.find_last_not_of('0') + 1);
  return digits.erase(0, digits.find_first_not_of('0'));
}

bool have_same_entries(const Value& left, const Value& right) {
  if (left.length() != right.length()) return false;
  for (size_t i = 0; i < left.as_dict().size(); ++i) {
    const auto& [key, value] = left.as_dict()[i];
    const auto& [opposite_key, opposite_value] = right.as_dict()[i];
    const Value* other = key == opposite_key ? &opposite_value : right.find(key);
    if (other == nullptr || value != *other) return false;
  }
  return true;
}

}  // namespace

void require_within_size_limit(size_t bytes) {
  if (bytes > kMaxBytes)
    fail<InvalidArgument>("a value exceeds the limit of {} MiB", kMaxBytes >> 20);
}

Value::Value(std::string text, Type type) : type_(type) {
  require_within_size_limit(text.size());
  weight_ = text.size();
  data_ = std::make_shared<const std::string>(std::move(text));
}

Value::Value(List items, Type type) : type_(type) {
  for (const Value& item : items) account_for(item);
  data_ = std::make_shared<const List>(std::move(items));
}

Value::Value(Dict entries) : type_(Type::kDict) {
  for (const auto& [key, value] : entries) {
    account_for(key);
    account_for(value);
  }
  data_ = std::make_shared<const Dict>(std::move(entries));
}

Value Value::function(Function body, const Value& captured) {
  Value value;
  value.type_ = Type::kFunction;
  value.account_for(captured);
  value.data_ = std::make_shared<const Function>(std::move(body));
  return value;
}

Value Value::from_json(const Json& json) {
  if (json.is_null()) return {};
  if (json.is_bool()) return json.as_bool();
  if (json.is_int()) return json.as_int();
  if (json.is_number()) return from_number(json);
  if (json.is_string()) return json.as_string();
  if (json.is_object()) return dict_from_json(json.as_object());
  List items;
  for (const Json& item : json.as_array()) items.push_back(from_json(item));
  return items;
}

// A float that loses nothing is spelled as Python would, so 1.50 prints as 1.5.
Value Value::from_number(const Json& number) {
  const std::string text = number.dump();
  const bool is_whole = text.find_first_not_of("-0123456789") == std::string::npos;
  Value value = number.nearest_double();
  const std::string shortest = fmt::format("{}", value.as_double());
  if (!is_whole && significant_digits(text) == significant_digits(shortest)) return value;
  if (is_whole) value.type_ = Type::kInt;
  value.weight_ = text.size();
  value.data_ = std::make_shared<const Json>(number);
  return value;
}

const Json* Value::long_number() const {
  const bool is_long = is_number() && std::holds_alternative<std::shared_ptr<const void>>(data_);
  return is_long ? &shared<Json>() : nullptr;
}

void Value::account_for(const Value& part) {
  if (part.depth_ == kMaxDepth) {
    fail<InvalidArgument>("a value is nested deeper than the limit of {} levels", kMaxDepth);
  }
  depth_ = std::max<uint8_t>(depth_, part.depth_ + 1);
  weight_ += part.weight();
  require_within_size_limit(weight_);
}

void Value::expect(bool holds, std::string_view what) const {
  if (!holds) fail<InvalidArgument>("expected {}, not {}", what, describe());
}

int64_t Value::as_int() const {
  expect(is_integer(), "an integer");
  if (long_number() != nullptr) {
    fail<InvalidArgument>("{} can only be printed, since it has more than 64 bits",
                          long_number()->excerpt());
  }
  return std::get<int64_t>(data_);
}

double Value::as_double() const {
  expect(is_number(), "a number");
  if (long_number() != nullptr) return long_number()->nearest_double();
  return is_integer() ? static_cast<double>(as_int()) : std::get<double>(data_);
}

const std::string& Value::as_string() const {
  expect(is_string(), "a string");
  return shared<std::string>();
}

const List& Value::as_list() const {
  expect(is_list(), "a list");
  return shared<List>();
}

const Dict& Value::as_dict() const {
  expect(is_dict(), "a dict");
  return shared<Dict>();
}

Namespace& Value::as_namespace() const {
  expect(type_ == Type::kNamespace, "a namespace");
  return *std::get<Namespace*>(data_);
}

const Function& Value::as_function() const {
  expect(type_ == Type::kFunction, "a supported function or method");
  return shared<Function>();
}

bool Value::truthy() const {
  if (is_undefined() || is_none()) return false;
  if (is_number()) return as_double() != 0;
  if (is_string()) return !as_string().empty();
  if (type_ == Type::kList || type_ == Type::kTuple || is_dict()) return length() > 0;
  return true;
}

int64_t Value::length() const {
  expect(is_iterable() && type_ != Type::kGenerator, "something with a length");
  if (is_undefined()) return 0;
  if (is_string()) return static_cast<int64_t>(utf8::count_characters(as_string()));
  return is_dict() ? std::ssize(as_dict()) : std::ssize(as_list());
}

List Value::items() const {
  expect(is_iterable(), "something iterable");
  if (is_list()) return as_list();
  List items;
  if (is_dict()) {
    for (const auto& entry : as_dict()) items.push_back(entry.first);
  } else if (is_string()) {
    require_within_size_limit(length() * sizeof(Value));
    for (std::string_view rest = as_string(); !rest.empty();) {
      items.emplace_back(utf8::pop_front(rest));
    }
  }
  return items;
}

const Value* Value::find(const Value& key) const {
  const auto entry = std::ranges::find(as_dict(), key, &Dict::value_type::first);
  return entry == as_dict().end() ? nullptr : &entry->second;
}

std::string Value::describe() const {
  switch (type_) {
    case Type::kUndefined: return fmt::format("'{}', which is undefined", shared<std::string>());
    case Type::kNone: return "None";
    case Type::kBool: return "a boolean";
    case Type::kInt: return "an integer";
    case Type::kFloat: return "a float";
    case Type::kString:
    case Type::kMarkup: return "a string";
    case Type::kList: return "a list";
    case Type::kTuple: return "a tuple";
    case Type::kGenerator: return "a generator";
    case Type::kDict: return "a dict";
    case Type::kNamespace: return "a namespace";
    case Type::kFunction: break;
  }
  return "a function";
}

bool Value::operator==(const Value& other) const {
  if (is_integer() && other.is_integer()) {
    const auto exact = [](const Value& x) {
      return x.long_number() != nullptr ? *x.long_number() : Json(x.as_int());
    };
    return exact(*this) == exact(other);
  }
  if (is_number() && other.is_number()) return as_double() == other.as_double();
  if (is_string() && other.is_string()) return as_string() == other.as_string();
  if (type_ != other.type_) return false;
  if (is_undefined() || is_none() || data_ == other.data_) return true;
  if (is_list()) return as_list() == other.as_list();
  return is_dict() && have_same_entries(*this, other);
}

void put(Dict& entries, const Value& key, Value value) {
  const auto entry = std::ranges::find(entries, key, &Dict::value_type::first);
  if (entry == entries.end()) {
    entries.emplace_back(key, std::move(value));
  } else {
    entry->second = std::move(value);
  }
}

}  // namespace lockstep::text::jinja
