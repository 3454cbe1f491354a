#pragma once

#include <vector>

#include "base/json.h"
#include "lockstep/request.h"

namespace lockstep::text {

/// The "post_processor" of tokenizer.json: the special tokens around a text.
struct PostProcessor {
  explicit PostProcessor(const Json& config);

  std::vector<TokenId> before;
  std::vector<TokenId> after;

 private:
  void wrap_in_template(const Json& config);
};

}  // namespace lockstep::text
