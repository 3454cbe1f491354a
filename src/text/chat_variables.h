#pragma once

#include "lockstep/request.h"
#include "text/jinja/value.h"

namespace lockstep::text {

/// What a template sees of a request: `messages`, `add_generation_prompt`, `tools`, `documents` and
/// the request's own variables. Throws InvalidArgument, naming the message that is wrong.
jinja::Namespace chat_variables(const Chat& chat);

}  // namespace lockstep::text
