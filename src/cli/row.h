#pragma once

#include <optional>
#include <string>

#include "base/json.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "lockstep/request.h"

namespace lockstep::cli {

/// What an input row passes on to its output row unchanged.
struct RowLabels {
  int64_t index = 0;
  std::optional<Json> id;
  Json::Object extra;  ///< The keys that mean nothing to us.
};

struct ParsedRow {
  RowLabels labels;  ///< As far as they could be read, also for a bad row.
  Request request;
  std::optional<std::string> error;
};

/// Checks a row's syntax and types. Ranges are for the engine to check.
ParsedRow parse_row(const InputRow& row, const RowDefaults& defaults);

}  // namespace lockstep::cli
