#pragma once

#include <string_view>

#include "text/chat/conversation.h"

namespace lockstep::text {

/// Moves what a family's template would drop or refuse to the place in which it reads that.
void adapt_to_template(std::string_view source, Conversation& conversation);

}  // namespace lockstep::text
