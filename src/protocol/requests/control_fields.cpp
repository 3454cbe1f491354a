#include "protocol/requests/control_fields.h"

#include "fields/request_fields.h"

namespace lockstep::protocol {

RunningRequests parse_running(std::string_view key, const Json& mode) {
  if (mode == "finish" || mode == "wait") return RunningRequests::kFinish;
  if (mode == "abort") return RunningRequests::kAbort;
  if (mode == "keep") return RunningRequests::kKeep;
  fail<InvalidArgument>("{} is {}; it must be one of finish, abort, keep and wait", key,
                        mode.excerpt());
}

MemoryTags parse_memory_tags(const Json& tags) {
  if (tags.is_null() || tags == Json(Json::Array())) return {};
  MemoryTags named{false, false};
  for (const Json& tag : tags.is_array() ? tags.as_array() : Json::Array(1, tags)) {
    if (tag != "weights" && tag != "kv_cache")
      fail<InvalidArgument>("a tag is {}; it must be one of weights, kv_cache", tag.excerpt());
    (tag == "weights" ? named.weights : named.kv_cache) = true;
  }
  return named;
}

int parse_sleep_level(const Json& level) {
  return level.is_null() ? 1 : under_key("level", [&] { return to_int(level); });
}

}  // namespace lockstep::protocol
