#pragma once

#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "base/json/json.h"
#include "fields/request_fields.h"

namespace lockstep::protocol {

/// A boolean, or 0 or 1. Throws InvalidArgument.
bool to_flag(const Json& value);

/// Reads the members of a request's object, and refuses those that nobody has read. Null counts as
/// absent. Calls throw InvalidArgument, naming the key.
class Fields {
 public:
  /// The object, or null for an empty one, must outlive this.
  explicit Fields(const Json& object);
  explicit Fields(Json&&) = delete;

  /// Whether the key is there at all, even as null.
  bool mentions(std::string_view key) const { return object_.find(key) != nullptr; }
  const Json& take(std::string_view key);
  /// Of two names for one field.
  const Json& take_either(std::string_view key, std::string_view other_key);
  const Json& require(std::string_view key);

  bool flag(std::string_view key, bool fallback = false);
  std::optional<int> integer(std::string_view key);
  std::optional<int64_t> long_integer(std::string_view key);
  std::optional<std::string> text(std::string_view key);

  /// Reads every sampling field but those in `others`, under the names of SamplingParams.
  void sampling(SamplingParams& params, std::initializer_list<std::string_view> others = {});

  /// Fields that only label a request, and cannot change its result.
  void skip(std::initializer_list<std::string_view> keys);
  /// Unsupported fields: an object that lists for each the values that mean "off".
  void allow_neutral(const Json& neutral_values);
  void refuse_others() const;

 private:
  template <typename Convert>
  auto read(std::string_view key, const Convert& convert) {
    const Json& value = take(key);
    using Value = decltype(convert(value));
    if (value.is_null()) return std::optional<Value>();
    return std::optional<Value>(under_key(key, [&] { return convert(value); }));
  }

  const Json& object_;
  std::set<std::string, std::less<>> taken_;
};

}  // namespace lockstep::protocol
