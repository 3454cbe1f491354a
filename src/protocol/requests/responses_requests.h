#pragma once

#include "protocol/requests/openai_requests.h"

/// The body of /v1/responses, which is read as the chat that it amounts to.
namespace lockstep::protocol {

struct ResponsesStyle {
  std::string id;
  Json settings;  ///< Those of the request that a response repeats.
  bool return_token_ids = false;
};

struct ResponsesRequest {
  Job job;
  ResponsesStyle style;
};

/// Throws InvalidArgument or HttpError.
ResponsesRequest parse_response_request(const Json& body, const Catalog& catalog);

}  // namespace lockstep::protocol
