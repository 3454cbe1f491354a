#pragma once

#include "text/conversation.h"
#include "text/jinja/value.h"
#include "text/wall_time.h"

namespace lockstep::text {

/// What a template sees of a request: `messages`, `add_generation_prompt`, `tools`, `documents`,
/// the request's own variables, and a `strftime_now` that prints `time`.
jinja::Namespace chat_variables(const Conversation& conversation, const WallTime& time);

}  // namespace lockstep::text
