#include "grammar/calendar.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>

namespace lockstep::grammar {
namespace {

// Only what the format's own pattern lacks. Empty for any other format.
std::string calendar_pattern(const Json& format) {
  constexpr std::string_view kYear = R"(([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9]))";
  constexpr std::string_view kUsualDay = R"(((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8])))";
  constexpr std::string_view kFourth = "(0[48]|[2468][048]|[13579][26])";
  constexpr std::string_view kTime = R"(\d\d:\d\d:[0-5])";
  if (format == "time") return fmt::format("^{}", kTime);
  if (format != "date" && format != "date-time") return "";
  std::string date = fmt::format(R"(^({0}-{1}|(\d\d{2}|{2}00)-02-29))", kYear, kUsualDay, kFourth);
  return format == "date" ? date : fmt::format("{}[Tt]{}", date, kTime);
}

Json with_real_dates_in_each(const Json& schemas_by_name) {
  Json::Object schemas = schemas_by_name.as_object();
  for (auto& member : schemas) member.second = with_real_dates(member.second);
  return schemas;
}

Json member_with_real_dates(std::string_view key, const Json& value) {
  constexpr std::string_view kMaps[] = {"properties", "patternProperties", "$defs", "definitions"};
  if (key == "const" || key == "enum") return value;
  const bool is_map = value.is_object() && std::ranges::count(kMaps, key) > 0;
  return is_map ? with_real_dates_in_each(value) : with_real_dates(value);
}

}  // namespace

Json with_real_dates(const Json& schema) {
  if (schema.is_array()) {
    Json::Array items;
    std::ranges::transform(schema.as_array(), std::back_inserter(items), with_real_dates);
    return items;
  }
  if (!schema.is_object()) return schema;
  Json::Object members;
  for (const auto& [key, value] : schema.as_object())
    members.emplace_back(key, member_with_real_dates(key, value));
  Json result = std::move(members);
  if (const std::string pattern = calendar_pattern(schema["format"]); !pattern.empty()) {
    Json::Array all = result["allOf"].is_null() ? Json::Array() : result["allOf"].as_array();
    all.emplace_back(Json::Object{{"pattern", pattern}});
    result.set("allOf", std::move(all));
  }
  return result;
}

}  // namespace lockstep::grammar
