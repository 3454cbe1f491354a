#include "text/chat/wall_time.h"

#include <clocale>

#include "base/error.h"
#include "base/json/json.h"

namespace lockstep::text {
namespace {

constexpr const char* kDateFormat = "%Y-%m-%d";
constexpr const char* kTimeFormat = "%Y-%m-%dT%H:%M:%S";

}  // namespace

WallTime::WallTime(std::tm fields) : fields_(fields) {
  ::timegm(&fields_);  // Fills in the days of the week and of the year.
  // With these, %z and %Z print nothing.
  fields_.tm_isdst = -1;
  fields_.tm_zone = "";
}

WallTime WallTime::now() {
  const std::time_t seconds = std::time(nullptr);
  std::tm local{};
  ::localtime_r(&seconds, &local);
  return WallTime(local);
}

WallTime WallTime::parse(const std::string& text) {
  for (const char* format : {kDateFormat, kTimeFormat}) {
    std::tm fields{};
    if (::strptime(text.c_str(), format, &fields) == nullptr) continue;
    // Printing it again catches 30 February, and whatever follows the time.
    if (const WallTime time(fields); time.strftime(format) == text) return time;
  }
  fail<InvalidArgument>("{} is not a time such as 2026-01-31 or 2026-01-31T09:30:00",
                        Json(text).excerpt());
}

std::string WallTime::to_string() const { return strftime(kTimeFormat); }

std::string WallTime::strftime(const std::string& format) const {
  static auto* const kPlainLocale = ::newlocale(LC_ALL_MASK, "C", nullptr);
  std::string text(kMaxGrowth * format.size() + 1, '\0');
  text.resize(::strftime_l(text.data(), text.size(), format.c_str(), &fields_, kPlainLocale));
  return text;
}

}  // namespace lockstep::text
