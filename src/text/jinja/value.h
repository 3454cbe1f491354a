#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "base/json/json.h"

namespace lockstep::text::jinja {

class Arguments;
class Value;

using List = std::vector<Value>;
using Dict = std::vector<std::pair<Value, Value>>;
using Function = std::function<Value(const Arguments&)>;
/// The one thing that a template can change. The rendering owns it, so cycles do no harm.
using Namespace = std::map<std::string, Value, std::less<>>;

/// The most that a value may weigh, or a template print.
inline constexpr size_t kMaxBytes = size_t{64} << 20;
void require_within_size_limit(size_t bytes);

/// An immutable value that behaves like Python's. Copies share their contents. Accessors throw
/// InvalidArgument if the type is another.
class Value {
 public:
  enum class Type : uint8_t {
    kUndefined,
    kNone,
    kBool,
    kInt,
    kFloat,
    kString,
    kMarkup,  ///< A string marked `safe`: what is added to it is escaped as HTML.
    kList,
    kTuple,
    kGenerator,  ///< From filters such as `map`: true even when empty.
    kDict,
    kNamespace,
    kFunction,
  };

  Value() : type_(Type::kNone) {}
  Value(bool value) : type_(Type::kBool), data_(int64_t{value}) {}
  Value(int64_t value) : type_(Type::kInt), data_(value) {}
  Value(double value) : type_(Type::kFloat), data_(value) {}
  Value(std::string text, Type type = Type::kString);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(List items, Type type = Type::kList);
  /// The keys must be distinct.
  Value(Dict entries);
  Value(Namespace* attributes) : type_(Type::kNamespace), data_(attributes) {}

  /// `name` is what was asked for, for the error if the value is used.
  static Value undefined(std::string_view name) { return {std::string(name), Type::kUndefined}; }
  /// `captured` is the value that the function holds on to, if any.
  static Value function(Function body, const Value& captured = {});
  static Value from_json(const Json& json);

  Type type() const { return type_; }
  bool is_undefined() const { return type_ == Type::kUndefined; }
  bool is_none() const { return type_ == Type::kNone; }
  bool is_integer() const { return type_ == Type::kInt || type_ == Type::kBool; }
  bool is_number() const { return is_integer() || type_ == Type::kFloat; }
  bool is_string() const { return type_ == Type::kString || type_ == Type::kMarkup; }
  bool is_list() const { return type_ >= Type::kList && type_ <= Type::kGenerator; }
  bool is_dict() const { return type_ == Type::kDict; }
  bool is_iterable() const { return is_string() || is_list() || is_dict() || is_undefined(); }

  int64_t as_int() const;
  double as_double() const;
  const std::string& as_string() const;
  const List& as_list() const;
  const Dict& as_dict() const;
  Namespace& as_namespace() const;
  const Function& as_function() const;
  /// Of a user's number that 64 bits cannot hold, which prints as it was written. Otherwise null.
  const Json* long_number() const;

  bool truthy() const;
  /// A string's length is in characters.
  int64_t length() const;
  /// What a loop visits: items, characters or keys.
  List items() const;
  /// A dict's entry, or null.
  const Value* find(const Value& key) const;
  /// Roughly the bytes that the value would fill if nothing in it were shared. It bounds the cost
  /// of comparing or printing the value.
  size_t weight() const { return sizeof(Value) + weight_; }

  /// For messages: "a string", or "'x', which is undefined".
  std::string describe() const;

  bool operator==(const Value& other) const;

 private:
  template <typename T>
  const T& shared() const {
    return *static_cast<const T*>(std::get<std::shared_ptr<const void>>(data_).get());
  }

  static Value from_number(const Json& number);
  void expect(bool holds, std::string_view what) const;
  void account_for(const Value& part);

  Type type_;
  uint8_t depth_ = 0;
  uint32_t weight_ = 0;
  std::variant<int64_t, double, Namespace*, std::shared_ptr<const void>> data_;
};

/// Adds an entry, or replaces its value in place.
void put(Dict& entries, const Value& key, Value value);

}  // namespace lockstep::text::jinja
