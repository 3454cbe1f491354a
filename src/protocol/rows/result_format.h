#pragma once

#include <string>
#include <string_view>

#include "lockstep/request.h"
#include "protocol/rows/row.h"

/// How results are written. Nothing here may vary with timing or layout.
namespace lockstep::protocol {

/// One line of JSON, with its newline.
std::string format_result_row(const RowLabels& labels, const SamplingParams& params,
                              const RequestOutput& output);
std::string format_error_row(const RowLabels& labels, std::string_view error);

enum class RowKind { kResult, kError, kForeign };

/// Which of those two functions made `line`, given without its newline, for the row `index`.
RowKind classify_row(std::string_view line, int64_t index);

/// The samples' texts for people to read, with a blank line between any two in a job.
std::string format_plain_text(int64_t index, const RequestOutput& output);

}  // namespace lockstep::protocol
