#pragma once

#include "text/chat/conversation.h"
#include "text/chat/wall_time.h"
#include "text/jinja/value.h"

namespace lockstep::text {

/// What a template sees of a request: `messages`, `add_generation_prompt`, `tools`, `documents`,
/// the request's own variables, and a `strftime_now` that prints `time`.
jinja::Namespace chat_variables(const Conversation& conversation, const WallTime& time);

}  // namespace lockstep::text
