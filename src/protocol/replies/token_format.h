#pragma once

#include <memory>

#include "protocol/replies/reply_format.h"
#include "protocol/replies/token_names.h"
#include "protocol/requests/token_requests.h"

namespace lockstep::protocol {

/// The replies of /inference/v1/generate. The names must outlive the result.
std::unique_ptr<ReplyFormat> token_format(TokenStyle style, const TokenNames& names);

}  // namespace lockstep::protocol
