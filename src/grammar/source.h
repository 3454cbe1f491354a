#pragma once

#include "grammar/llguidance.h"

namespace lockstep::grammar {

/// The grammar that a request asks for. Throws InvalidArgument.
Source source_of(const StructuredOutputs& wanted);
/// Such as "the JSON schema", for a message.
const char* kind_of(const StructuredOutputs& wanted);

}  // namespace lockstep::grammar
