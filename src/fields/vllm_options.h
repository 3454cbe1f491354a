#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "base/json/json.h"

/// The options of vLLM's engine that ours lacks, for Python and the command line alike.
namespace lockstep::fields {

struct VllmOption {
  std::string_view name;
  /// A JSON list of the values that cannot change a result here. Empty for any value.
  std::string_view harmless;
  /// What to do in place of any other value.
  std::string_view advice;

  /// As a flag it takes no value.
  bool is_switch() const;
  /// Throws InvalidArgument, with the advice, unless the value is harmless.
  void check(const Json& value) const;
};

std::span<const VllmOption> vllm_options();

/// vLLM gathers some of our options in dicts. For each dict and key, this has our option's name.
const std::map<std::string, std::map<std::string, std::string>>& vllm_sections();

}  // namespace lockstep::fields
