#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/tokenizer/tokenizer.h"

namespace lockstep::engine {

/// How `other` differs from `served` in the text of an id, or in how it cuts words. It goes by what
/// they do, since transformers rewrites all of a tokenizer's files when it saves them.
std::optional<std::string> find_difference(const text::Tokenizer& served,
                                           const text::Tokenizer& other, int vocab_size,
                                           std::string_view other_pad_token);

}  // namespace lockstep::engine
