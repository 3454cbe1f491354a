#pragma once

#include <string>

#include "protocol/requests/job.h"

/// The body of vLLM's /inference/v1/generate, which takes token ids and returns token ids.
namespace lockstep::protocol {

/// What a request says about its reply.
struct TokenStyle {
  std::string id;
  bool logprobs = false;
  bool prompt_logprobs = false;
  bool sampling_mask = false;
};

struct TokenRequest {
  Job job;
  TokenStyle style;
};

/// Why images cannot come as vLLM's `features`, and how they can.
inline constexpr const char* kNoImageFeatures =
    "this server neither makes nor takes processed image features; give /inference/v1/generate the "
    "images themselves, as data URLs in the field images";

/// Throws InvalidArgument or HttpError.
TokenRequest parse_token_request(const Json& body, const Catalog& catalog);

}  // namespace lockstep::protocol
