#include "weights/table/quantization_config.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/error.h"
#include "weights/table/fused_experts.h"

namespace lockstep::weights {
namespace {

// The module under the name that the engine has for it.
std::string canonical_module(const NameRules& rules, const std::string& module) {
  constexpr std::string_view kEnding = ".weight";
  const std::string name = rules.canonical(module + std::string(kEnding));
  return name.ends_with(kEnding) ? name.substr(0, name.size() - kEnding.size()) : module;
}

}  // namespace

QuantizationConfig::QuantizationConfig(Coding coding, const std::vector<std::string>& skipped,
                                       const NameRules& rules)
    : coding_(coding) {
  for (const std::string& pattern : skipped) {
    if (pattern.find_first_of("\\^$|?+()[]{}:") != std::string::npos) {
      fail<InvalidArgument>(
          "the module {:?} is a regular expression, of which only .* is supported", pattern);
    }
    std::string name = canonical_module(rules, pattern);
    if (name.find(".experts.") != std::string::npos && !name.ends_with(".experts.") &&
        !name.ends_with(".experts.*") && !is_unused(name)) {
      fail<InvalidArgument>(
          "the module {:?} is among a layer's routed experts, which can only be exempt all "
          "together, as .experts",
          pattern);
    }
    if (name.ends_with(".experts.*") || name.ends_with(".experts.")) name.erase(name.rfind('.'));
    if (name.find('*') == std::string::npos) {
      names_.insert(std::move(name));
      continue;
    }
    for (size_t at = 0; (at = name.find(".*", at)) != std::string::npos;) name.erase(at, 1);
    globs_.push_back(std::move(name));
  }
}

bool QuantizationConfig::matches_whole(std::string_view module) const {
  return names_.contains(module) || std::ranges::any_of(globs_, [&](const std::string& glob) {
           return ::fnmatch(glob.c_str(), std::string(module).c_str(), 0) == 0;
         });
}

bool QuantizationConfig::skips(std::string_view name) const {
  if (names_.empty() && globs_.empty()) return false;
  const std::string_view module = experts_module(name).value_or(name.substr(0, name.rfind('.')));
  for (size_t at = 0; at < module.size(); ++at) {
    if (names_.contains(module.substr(at))) return true;
    if (module[at] != '.') continue;
    if (matches_whole(module.substr(0, at)) || names_.contains(module.substr(0, at + 1)))
      return true;
  }
  return matches_whole(module);
}

}  // namespace lockstep::weights
