#pragma once

#include <string>
#include <vector>

#include "base/json/json.h"

/// The option hf_overrides. All of these throw InvalidArgument.
namespace lockstep::models {

/// An empty text gives an empty object.
Json parse_overrides(const std::string& text);

/// As in vLLM, a section such as text_config is changed key by key, and any other value as a whole.
Json with_overrides(Json config, const Json& overrides);

/// In a file an unknown key is harmless. In an override it is a slip that would go unnoticed.
void check_overrides_are_known(const Json& overrides, const std::vector<std::string>& unknown_keys);

}  // namespace lockstep::models
