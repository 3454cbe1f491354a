#pragma once

#include "protocol/requests/sglang_requests.h"

namespace lockstep::protocol {

/// What a reply calls a weight version. Without one, that is its number.
using VersionLabel = std::function<Json(int64_t)>;

/// One sample's reply, for /generate and VerlEngine.generate(). `seconds` is the request's latency.
Json sglang_reply(const SglangItem& item, const RequestOutput& output,
                  const CompletionOutput& sample, double seconds, const VersionLabel& label = {});

}  // namespace lockstep::protocol
