#pragma once

#include "base/json/json.h"
#include "lockstep/engine.h"
#include "protocol/requests/job.h"
#include "protocol/rows/row_defaults.h"

/// A row of OpenAI's batch format: {"custom_id": ..., "method": "POST", "url": ..., "body": ...}.
namespace lockstep::protocol {

bool is_openai_key(std::string_view key);

/// The body as the server reads it, with the job's defaults. Throws InvalidArgument.
Request read_openai_row(const Json& row, const RowDefaults& defaults, Catalog catalog);

}  // namespace lockstep::protocol
