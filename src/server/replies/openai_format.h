#pragma once

#include <memory>

#include "server/protocol/openai_requests.h"
#include "server/replies/reply_format.h"
#include "server/replies/token_names.h"

namespace lockstep::server {

/// Completions and chat completions. `names` must outlive it.
std::unique_ptr<ReplyFormat> openai_format(OpenAiStyle style, const TokenNames& names);

}  // namespace lockstep::server
