#pragma once

#include <optional>

#include "base/json/json.h"
#include "lockstep/request.h"

namespace lockstep::protocol {

/// OpenAI's `message` without its role, for the server, batch files and Python. Given the number of
/// the calls before it, it is a stream's `delta`.
Json message_json(const AssistantMessage& message, std::optional<size_t> earlier_calls = {});

}  // namespace lockstep::protocol
