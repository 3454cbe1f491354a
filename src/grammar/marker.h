#pragma once

#include <span>
#include <string>
#include <vector>

#include "grammar/llguidance.h"

namespace lockstep::grammar {

/// Finds StructuredOutputs::begins_after in an output, however its tokens cut it. A search's state
/// is the number of the marker's bytes with which the output ends.
class Marker {
 public:
  /// The vocabulary must outlive this. An empty marker is found from the start.
  Marker(const Vocabulary& vocabulary, std::string text);

  bool is_found(size_t state) const { return state == text_.size(); }
  size_t advance(size_t state, TokenId token) const;
  /// The tokens that would complete it and go on, with bytes that the grammar has not checked.
  std::span<const TokenId> overshooting(size_t state) const { return overshooting_[state]; }

 private:
  const Vocabulary& vocabulary_;
  std::string text_;
  std::vector<std::vector<TokenId>> overshooting_;
};

}  // namespace lockstep::grammar
