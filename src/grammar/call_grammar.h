#pragma once

#include <string>

#include "base/json/json.h"
#include "text/reply/reply_rules.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep::grammar {

/// A grammar in Lark's notation whose texts are calls that a parser with these rules finds, with
/// arguments that fit the schemas of `functions`. If `answer` is set, the text may be
/// such an answer instead. Throws InvalidArgument.
std::string call_grammar(const text::ReplyRules& rules, const Json::Array& functions,
                         const StructuredOutputs& answer, const text::Tokenizer& tokenizer);

/// The same for a whole turn in harmony, with its reasoning and its headers. The model has several
/// ways to write a header, so no `begins_after` would find them all. `functions` may be empty.
std::string harmony_grammar(const text::ReplyRules& rules, const Json::Array& functions,
                            const StructuredOutputs& answer, const text::Tokenizer& tokenizer);

}  // namespace lockstep::grammar
