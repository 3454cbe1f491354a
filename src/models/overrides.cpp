#include "models/overrides.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep::models {
namespace {

constexpr const char* kRopeKeys[] = {"rope_scaling", "rope_parameters"};
constexpr const char* kTheta = "rope_theta";

// A file may spell the rope in another way than an override does, and its spelling could win. So
// this removes what the overrides replace, and keeps the theta where both spellings find it.
void make_way_for_rope(Json& config, const Json& overrides) {
  const auto is_given = [&](const char* key) { return overrides.find(key) != nullptr; };
  const bool replaces_all = std::ranges::any_of(kRopeKeys, is_given);
  for (const char* key : {kRopeKeys[1], kRopeKeys[0]}) {
    Json rope = config[key];
    if (!rope.is_object()) continue;
    if (replaces_all && !rope[kTheta].is_null()) config.set(kTheta, rope[kTheta]);
    if (is_given(kTheta) && !rope[kTheta].is_null()) rope.set(kTheta, overrides[kTheta]);
    config.set(key, replaces_all ? Json() : rope);
  }
}

// `path` is like "text_config.rope_parameters.factor".
bool has_path(const Json& object, std::string_view path) {
  const size_t dot = path.find('.');
  const std::string_view key = path.substr(0, dot);
  const Json* value = object.is_object() ? object.find(key) : nullptr;
  if (value == nullptr && key == kRopeKeys[1] && object.is_object())
    value = object.find(kRopeKeys[0]);
  return value != nullptr &&
         (dot == std::string_view::npos || has_path(*value, path.substr(dot + 1)));
}

}  // namespace

Json parse_overrides(const std::string& text) try {
  return text.empty() ? Json::Object() : Json::parse(text).as_object();
} catch (const InvalidArgument& error) {
  fail<InvalidArgument>("hf_overrides: {}", error.what());
}

Json with_overrides(Json config, const Json& overrides) {
  if (overrides.as_object().empty()) return config;
  make_way_for_rope(config, overrides);
  for (const auto& [key, value] : overrides.as_object()) {
    const bool is_section =
        key.ends_with("_config") && config[key].is_object() && value.is_object();
    config.set(key, is_section ? with_overrides(config[key], value) : value);
  }
  return config;
}

void check_overrides_are_known(const Json& overrides,
                               const std::vector<std::string>& unknown_keys) {
  for (const std::string& key : unknown_keys) {
    if (has_path(overrides, key)) fail<InvalidArgument>("this model has no setting {}", key);
  }
}

}  // namespace lockstep::models
