#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"

namespace lockstep::models {

/// Typed reads from an object in config.json. Null counts as absent, and a field with no fallback
/// is required. All throw InvalidArgument, naming the field.
class Config {
 public:
  /// Keeps every product of two sizes and a layer count far from overflow.
  static constexpr int kMaxSize = 1 << 22;
  static constexpr int kMaxLayers = 4096;

  explicit Config(const Json& object) : object_(object) {}

  bool has(std::string_view key) const { return !object_[key].is_null(); }
  bool is_set_to_null(std::string_view key) const;
  Config section(std::string_view key) const;

  /// From 1 to `limit`.
  int size(std::string_view key, std::optional<int> fallback = {}, int limit = kMaxSize) const;
  /// From 0 to `limit`.
  int count(std::string_view key, int fallback, int limit = kMaxSize) const;
  double non_negative(std::string_view key, double fallback) const;
  double positive(std::string_view key, std::optional<double> fallback = {}) const;
  bool flag(std::string_view key, bool fallback) const;
  std::string text(std::string_view key, const std::string& fallback) const;
  /// These take one value or a list.
  std::vector<int64_t> integers(std::string_view key) const;
  std::vector<std::string> texts(std::string_view key) const;

 private:
  int integer(std::string_view key, std::optional<int> fallback, int least, int most) const;

  const Json& object_;
};

}  // namespace lockstep::models
