#pragma once

#include <vector>

#include "base/json/json.h"
#include "lockstep/request.h"

namespace lockstep::text {

/// The "post_processor" of tokenizer.json: the special tokens around a text.
class PostProcessor {
 public:
  explicit PostProcessor(const Json& config);

  void wrap(std::vector<TokenId>& ids) const;
  /// The same, but it doesn't repeat leading tokens that `ids` has already.
  void wrap_once(std::vector<TokenId>& ids) const;

 private:
  void wrap_in_template(const Json& config);

  std::vector<TokenId> before_;
  std::vector<TokenId> after_;
};

}  // namespace lockstep::text
