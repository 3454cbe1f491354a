#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "base/json/json.h"
#include "text/unicode/regex.h"

namespace lockstep::text {

/// The "decoder" of tokenizer.json, reduced to a form that can run token by token: replacements
/// within each token, then tokens to bytes, then a strip from the start of the whole text.
class Decoder {
 public:
  struct Fragment {
    std::string bytes;  ///< They may begin or end within a character.
    bool is_fallback_byte = false;
  };

  struct Strip {
    std::string character;
    size_t count = 0;
  };

  explicit Decoder(const Json& config);

  Fragment decode(std::string_view token, bool is_first) const;
  const Strip& leading_strip() const { return strip_; }

 private:
  /// The parts of the form, in order.
  enum class Stage { kTokens, kBytes, kFused, kStripped };

  struct Replacement {
    Regex pattern;
    std::string content;
    std::string content_in_first_token;
  };

  Stage add(const Json& config, Stage stage);

  std::vector<Replacement> replacements_;
  bool joins_with_spaces_;
  bool byte_level_ = false;
  bool byte_fallback_ = false;
  Strip strip_;
};

}  // namespace lockstep::text
