#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json/json.h"

namespace lockstep::models {

/// Typed reads from an object in config.json. Null counts as absent, and a field with no fallback
/// is required. All throw InvalidArgument, naming the field.
///
/// A config and its sections remember their reads. That gives the model's settings, whatever the
/// file's spelling, and the keys that nothing has read.
class Config {
 public:
  /// Keeps every product of two sizes and a layer count far from overflow.
  static constexpr int kMaxSize = 1 << 22;
  static constexpr int kMaxLayers = 4096;

  /// Each value that was read, or its default, as JSON.
  using Settings = std::map<std::string, std::string>;

  struct UnreadKey {
    const Json& section;
    std::string prefix;  ///< Such as "text_config.".
    std::string key;
  };

  explicit Config(const Json& object);

  bool has(std::string_view key) const { return !object_[key].is_null(); }
  bool is_set_to_null(std::string_view key) const;
  bool is_empty() const { return object_.as_object().empty(); }
  Config section(std::string_view key) const;
  /// Empty if it is absent. Its settings go by `name`, which is one for all spellings.
  Config optional_section(std::string_view key, std::string_view name) const;
  /// Stands in for a section that is absent. The object must outlive the config.
  Config default_section(const Json& object, std::string_view name) const;
  /// A view in which that flag has this value, whatever the file says.
  Config with_flag(std::string key, bool value) const;
  /// A view whose reads do not become settings, for keys that are only checked or respell another.
  Config unrecorded() const;

  /// An integer from 1 to `limit`.
  int size(std::string_view key, std::optional<int> fallback = {}, int limit = kMaxSize) const;
  /// An integer from 0 to `limit`.
  int count(std::string_view key, int fallback, int limit = kMaxSize) const;
  double non_negative(std::string_view key, double fallback) const;
  double positive(std::string_view key, std::optional<double> fallback = {}) const;
  bool flag(std::string_view key, bool fallback) const;
  std::string text(std::string_view key, const std::string& fallback) const;
  /// These take one value or a list.
  std::vector<int64_t> integers(std::string_view key) const;
  std::vector<double> numbers(std::string_view key) const;
  std::vector<std::string> texts(std::string_view key) const;

  /// For a setting that several keys decide.
  void record(std::string_view name, const Json& value) const;
  const Settings& settings() const;
  /// The keys that nothing has read, in all the sections that were opened.
  std::vector<UnreadKey> unread_keys() const;

 private:
  struct Reading;

  Config(const Json& object, std::shared_ptr<Reading> reading, std::string prefix);

  template <typename T, typename Convert>
  T read(std::string_view key, const std::optional<T>& fallback, const Convert& convert) const;
  template <typename T, typename Convert>
  std::vector<T> read_list(std::string_view key, const Convert& convert) const;
  int integer(std::string_view key, std::optional<int> fallback, int least, int most) const;

  const Json& object_;
  std::shared_ptr<Reading> reading_;
  std::string prefix_;
  bool records_ = true;
  std::map<std::string, bool, std::less<>> fixed_flags_;
};

}  // namespace lockstep::models
