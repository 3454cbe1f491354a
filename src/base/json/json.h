#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace lockstep {

/// A JSON value whose objects keep their order. It keeps nlohmann's header, at four seconds a file,
/// behind one source file. Accessors throw InvalidArgument: "expected a string, not 3".
class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;

  /// Values are copied and destroyed recursively, so depth must be bounded.
  static constexpr int kMaxDepth = 64;

  /// Numbers keep their spelling, however long they are. NaN and Infinity count as numbers, since
  /// Python writes them. Throws InvalidArgument with the place and cause.
  static Json parse(std::string_view text);

  Json() = default;
  Json(std::nullptr_t) {}
  Json(bool value) : value_(value) {}
  Json(double value) : value_(value) {}
  Json(const char* value) : value_(std::string(value)) {}
  Json(std::string_view value) : value_(std::string(value)) {}
  Json(std::string value) : value_(std::move(value)) {}
  Json(Array value) : value_(std::move(value)) {}
  Json(Object value) : value_(std::move(value)) {}

  template <std::integral T>
  Json(T value) {
    if (std::in_range<int64_t>(value)) {
      value_ = static_cast<int64_t>(value);
    } else {
      value_ = Numeral{std::to_string(value)};
    }
  }

  template <typename T>
  Json(const std::vector<T>& items) : value_(Array(items.begin(), items.end())) {}

  bool is_null() const { return holds<std::monostate>(); }
  bool is_bool() const { return holds<bool>(); }
  bool is_int() const { return holds<int64_t>(); }
  bool is_number() const { return is_int() || holds<double>() || holds<Numeral>(); }
  bool is_string() const { return holds<std::string>(); }
  bool is_array() const { return holds<Array>(); }
  bool is_object() const { return holds<Object>(); }

  bool as_bool() const;
  /// Also takes a whole number that is written as 3.0.
  int64_t as_int() const;
  /// Refuses a NaN or infinity that was parsed, which no setting can use.
  double as_double() const;
  /// The nearest double to any number.
  double nearest_double() const;
  const std::string& as_string() const;
  const Array& as_array() const;
  const Object& as_object() const;

  /// An object's member, found by a linear search; of two with one key, the last. Null if absent.
  const Json* find(std::string_view key) const;
  /// The member, or a null value if it is absent.
  const Json& operator[](std::string_view key) const;
  /// The member, which must exist.
  const Json& at(std::string_view key) const;
  /// Adds or replaces a member.
  void set(std::string_view key, Json value);

  /// One line if `indent` is 0. Parsed numbers are as they were written. Other doubles read back
  /// exactly, or become null if they are not finite. Bytes that are not UTF-8 become U+FFFD.
  std::string dump(int indent = 0) const;
  /// The start of dump(), for a message.
  std::string excerpt() const;

  /// 1.0 equals 1.00, but not 1.
  bool operator==(const Json&) const;

 private:
  friend class JsonCodec;

  /// A number that is no int64_t, as it was written.
  struct Numeral {
    std::string text;

    bool operator==(const Numeral&) const = default;
  };

  bool is_long_integer() const;

  template <typename T>
  bool holds() const {
    return std::holds_alternative<T>(value_);
  }

  template <typename T>
  const T& expect(std::string_view what) const;

  std::variant<std::monostate, bool, int64_t, double, Numeral, std::string, Array, Object> value_;
};

/// One of a model's JSON files, or nothing if it doesn't exist. Throws ModelError, naming the file.
std::optional<Json> read_model_json(const std::filesystem::path& path);

}  // namespace lockstep
