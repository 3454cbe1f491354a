#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json/json.h"
#include "lockstep/request.h"
#include "protocol/requests/job.h"
#include "protocol/rows/input_row.h"
#include "protocol/rows/row_defaults.h"

namespace lockstep::protocol {

/// What an input row passes on to its output row unchanged.
struct RowLabels {
  int64_t index = 0;
  std::optional<Json> id;
  Json::Object extra;  ///< The keys that mean nothing to us.
};

struct ParsedRow {
  RowLabels labels;                       ///< As far as they could be read, also for a bad row.
  std::vector<std::string> unknown_keys;  ///< Those in `extra` that may be misspelt settings.
  Request request;
  std::optional<std::string> error;
};

/// Checks a row's syntax and types. Ranges are for the engine to check.
ParsedRow parse_row(const InputRow& row, const RowDefaults& defaults, const Catalog& catalog = {});

}  // namespace lockstep::protocol
