#pragma once

#include "base/json/json.h"
#include "grammar/llguidance.h"

namespace lockstep::grammar {

/// The grammar that a request asks for. Throws InvalidArgument.
Source source_of(const StructuredOutputs& wanted);
/// The same grammar as an expression within another in Lark's notation.
std::string lark_expression(const StructuredOutputs& wanted);
/// A schema as the library takes it. Throws InvalidArgument.
std::string schema_source(Json schema, const std::optional<std::string>& whitespace_pattern);
/// Such as "the JSON schema", for a message.
const char* kind_of(const StructuredOutputs& wanted);

}  // namespace lockstep::grammar
