#pragma once

#include <string>

#include "base/json/json.h"
#include "text/reply/reply_rules.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep::grammar {

/// A grammar in Lark's notation whose texts are calls that a parser with these rules finds, with
/// arguments that fit the schemas of `functions`. If `answer` has a JSON schema, the text may be
/// such a value instead. Throws InvalidArgument.
std::string call_grammar(const text::ReplyRules& rules, const Json::Array& functions,
                         const StructuredOutputs& answer, const text::Tokenizer& tokenizer);

}  // namespace lockstep::grammar
