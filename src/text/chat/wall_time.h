#pragma once

#include <ctime>
#include <string>

namespace lockstep::text {

/// A date and a time of day without a zone, like Python's datetime.now(). It prints the same on
/// every host, whatever the zone and locale there.
class WallTime {
 public:
  /// No conversion without a width prints more bytes than this for each of its own.
  static constexpr size_t kMaxGrowth = 16;

  /// On the local clock.
  static WallTime now();
  /// "2026-01-31" or "2026-01-31T09:30:00". Throws InvalidArgument.
  static WallTime parse(const std::string& text);

  /// The longer of those two forms.
  std::string to_string() const;
  std::string strftime(const std::string& format) const;

 private:
  explicit WallTime(std::tm fields);

  std::tm fields_;
};

}  // namespace lockstep::text
