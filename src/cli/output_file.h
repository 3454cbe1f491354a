#pragma once

#include <memory>
#include <string>

#include "cli/output.h"

namespace lockstep::cli {

/// The side file holds the job's manifest on its first line, and then a line for each output row
/// with the digest of its input row. A digest is written before its row. A row counts as done if
/// both lines are whole, so a job may be cut at any byte of either file.
std::string side_file_path(const std::string& output_path);

/// A regular file that can be resumed. It stays locked against other jobs.
std::unique_ptr<Output> open_output_file(const std::string& path, bool resume, bool overwrite);

}  // namespace lockstep::cli
