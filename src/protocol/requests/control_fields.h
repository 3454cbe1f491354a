#pragma once

#include <string_view>

#include "base/json/json.h"
#include "lockstep/engine.h"

/// The arguments of control calls, from HTTP and from Python. All throw InvalidArgument.
namespace lockstep::protocol {

/// `key` is the caller's name for the argument.
RunningRequests parse_running(std::string_view key, const Json& mode);
/// One tag or a list. As in SGLang, null and an empty list name all memory.
MemoryTags parse_memory_tags(const Json& tags);
/// Null is level 1. The range is for the ranks to check, all alike.
int parse_sleep_level(const Json& level);

}  // namespace lockstep::protocol
