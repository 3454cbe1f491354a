#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "base/json/json.h"

namespace lockstep::text {

/// A stretch of text on its way to becoming words.
struct Piece {
  std::string_view text;
  bool starts_input = false;
};

/// The "pre_tokenizer" of tokenizer.json: cuts text into the words that merges stay within.
class PreTokenizer {
 public:
  /// A piece's text lasts only for the call.
  using Sink = std::function<void(Piece)>;
  using Step = std::function<void(Piece, const Sink&)>;

  explicit PreTokenizer(const Json& config);

  /// A sink that runs all steps, and passes the words, none of them empty, to `words`.
  Sink into(Sink words) const;

 private:
  void add(const Json& config);

  std::vector<Step> steps_;
};

}  // namespace lockstep::text
