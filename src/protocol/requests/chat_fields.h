#pragma once

#include <string_view>

#include "protocol/requests/fields.h"

namespace lockstep::protocol {

/// Where a chat's prompt ends, and which calls its reply may hold.
inline constexpr std::string_view kTurnKeys[] = {
    "continue_final_message", "required_prefix_token_ids", "tool_choice", "parallel_tool_calls"};

/// Reads those keys and add_generation_prompt, for the server, batch files and Python. Without that
/// key, the chat keeps its own value unless it is to be continued. Throws InvalidArgument.
void read_turn_fields(Fields& fields, Chat& chat);

}  // namespace lockstep::protocol
