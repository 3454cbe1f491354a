#pragma once

#include <memory>

#include "protocol/replies/reply_format.h"
#include "protocol/replies/token_names.h"
#include "protocol/requests/openai_requests.h"

namespace lockstep::protocol {

/// Completions and chat completions. `names` must outlive it.
std::unique_ptr<ReplyFormat> openai_format(OpenAiStyle style, const TokenNames& names);

}  // namespace lockstep::protocol
