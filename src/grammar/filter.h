#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "grammar/marker.h"
#include "sched/token_filter.h"

namespace lockstep::grammar {

/// A compiled StructuredOutputs, which requests share.
struct Grammar {
  std::shared_ptr<const Vocabulary> vocabulary;
  Marker marker;
  Matcher start;
  /// If there is one, only an output that begins with it waits for the marker.
  std::optional<TokenId> opener;
};

/// All that restricts a request's tokens.
struct Constraints {
  std::vector<MaskWord> allowed;  ///< At any position.
  /// The last token of each is banned where the output ends with the others.
  std::vector<std::vector<TokenId>> bad_sequences;
  std::shared_ptr<const Grammar> grammar;  ///< It may be null.
};

/// The filter of an empty output.
std::unique_ptr<sched::TokenFilter> make_filter(Constraints constraints);

}  // namespace lockstep::grammar
