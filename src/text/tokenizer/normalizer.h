#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json/json.h"

namespace lockstep::text {

/// The "normalizer" of tokenizer.json: rewrites text before it is split.
class Normalizer {
 public:
  using Step = std::function<std::string(std::string_view)>;

  explicit Normalizer(const Json& config);

  std::string apply(std::string_view text) const;

 private:
  std::vector<Step> steps_;
};

}  // namespace lockstep::text
