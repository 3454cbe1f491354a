#pragma once

#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/json/json.h"

/// Reading the parts of tokenizer.json: objects with a "type", or sequences of them.
namespace lockstep::text {

inline const std::string& type_of(const Json& component) {
  return component.at("type").as_string();
}

/// The steps of a component in order. It may be null, or a Sequence with its steps in `list_key`.
inline std::vector<const Json*> steps_of(const Json& component, std::string_view list_key) {
  if (component.is_null()) return {};
  if (type_of(component) != "Sequence") return {&component};
  std::vector<const Json*> steps;
  for (const Json& item : component.at(list_key).as_array()) {
    const std::vector<const Json*> inner = steps_of(item, list_key);
    steps.insert(steps.end(), inner.begin(), inner.end());
  }
  return steps;
}

inline bool flag_of(const Json& component, std::string_view key, bool fallback = false) {
  const Json& value = component[key];
  return value.is_null() ? fallback : value.as_bool();
}

[[noreturn]] inline void refuse_component(std::string_view kind, const Json& component,
                                          std::string_view supported) {
  fail<InvalidArgument>("the {} {} is not supported; these are: {}", kind, type_of(component),
                        supported);
}

/// Where Metaspace puts a space before the text.
enum class PrependScheme { kAlways, kFirst, kNever };

inline PrependScheme prepend_scheme_of(const Json& metaspace) {
  if (!flag_of(metaspace, "add_prefix_space", true)) return PrependScheme::kNever;
  const Json& scheme = metaspace["prepend_scheme"];
  if (scheme.is_null() || scheme == "always") return PrependScheme::kAlways;
  if (scheme == "first") return PrependScheme::kFirst;
  if (scheme == "never") return PrependScheme::kNever;
  fail<InvalidArgument>("the prepend_scheme {} is not supported", scheme.excerpt());
}

}  // namespace lockstep::text
