#pragma once

#include <memory>
#include <vector>

#include "protocol/replies/reply_format.h"
#include "protocol/replies/sglang_reply.h"

namespace lockstep::protocol {

/// As in SGLang, each event of a stream has all of its sample so far.
std::unique_ptr<ReplyFormat> sglang_format(std::vector<SglangItem> items, bool is_batch,
                                           VersionLabel label = {});

}  // namespace lockstep::protocol
