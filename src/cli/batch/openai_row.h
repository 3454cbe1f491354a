#pragma once

#include "base/json/json.h"
#include "cli/batch/job_options.h"
#include "lockstep/engine.h"
#include "protocol/requests/job.h"

/// A row of OpenAI's batch format: {"custom_id": ..., "method": "POST", "url": ..., "body": ...}.
namespace lockstep::cli {

bool is_openai_key(std::string_view key);

/// The body as the server reads it, with the job's defaults. Throws InvalidArgument.
Request read_openai_row(const Json& row, const RowDefaults& defaults, protocol::Catalog catalog);

}  // namespace lockstep::cli
