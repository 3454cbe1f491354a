#pragma once

#include <exception>
#include <string>

#include "server/http/exchange.h"

namespace lockstep::server {

/// OpenAI's error body, with the status that the exception's type calls for. `success` and
/// `message` stand beside it for SGLang's clients.
Reply error_reply(const std::exception_ptr& error);

}  // namespace lockstep::server
