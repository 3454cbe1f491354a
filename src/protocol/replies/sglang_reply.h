#pragma once

#include "protocol/requests/sglang_requests.h"

namespace lockstep::protocol {

/// One sample's reply, for /generate and VerlEngine.generate(). `seconds` is the request's latency.
Json sglang_reply(const SglangItem& item, const RequestOutput& output,
                  const CompletionOutput& sample, double seconds);

}  // namespace lockstep::protocol
