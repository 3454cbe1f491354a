#pragma once

#include <memory>

#include "protocol/replies/reply_format.h"
#include "protocol/requests/responses_requests.h"

namespace lockstep::protocol {

/// The replies of /v1/responses. Their items are the reasoning, the message and then the calls.
std::unique_ptr<ReplyFormat> responses_format(ResponsesStyle style);

}  // namespace lockstep::protocol
