#pragma once

#include <functional>
#include <string_view>

#include "base/json/json.h"
#include "lockstep/request.h"

/// StructuredOutputs as JSON, under vLLM's, OpenAI's and SGLang's names.
namespace lockstep {

/// vLLM's object `structured_outputs`. Throws InvalidArgument.
StructuredOutputs parse_structured_outputs(const Json& object);
/// Null if nothing is set.
Json to_json(const StructuredOutputs& wanted);

/// Whether it is one of the other keys that ask for structured output, such as `response_format`.
bool is_structure_alias(std::string_view key);
/// If a request has any of those keys, they and its `structured_outputs` replace `wanted`.
/// `member` gives the request's value for a key, or null.
void read_structure_aliases(const std::function<const Json&(std::string_view)>& member,
                            StructuredOutputs& wanted);

}  // namespace lockstep
