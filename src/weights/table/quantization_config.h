#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/plugin/coding.h"
#include "weights/table/names.h"

namespace lockstep::weights {

/// What a checkpoint's config.json says of its quantisation.
class QuantizationConfig {
 public:
  QuantizationConfig() = default;
  /// `skipped` is its modules_to_not_convert. Of regular expressions these may have only ".*", and
  /// it throws InvalidArgument for more.
  QuantizationConfig(Coding coding, const std::vector<std::string>& skipped,
                     const NameRules& rules);

  Coding coding() const { return coding_; }
  /// Whether a pattern matches the start of a tensor's module, up to a dot, or its end. As in
  /// transformers, all of a layer's experts are one module.
  bool skips(std::string_view name) const;

 private:
  bool matches_whole(std::string_view module) const;

  Coding coding_ = Coding::kNone;
  std::set<std::string, std::less<>> names_;
  std::vector<std::string> globs_;
};

}  // namespace lockstep::weights
