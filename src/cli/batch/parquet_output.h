#pragma once

#include <memory>
#include <string>

#include "cli/batch/output.h"

namespace lockstep::cli {

/// Whether a job with this `-o` writes Parquet.
bool wants_parquet(const std::string& path, bool resume);

/// A Parquet file can be neither appended to nor read before it is whole. So the job writes and
/// resumes JSON Lines at this path, and converts them at its end.
std::string parquet_rows_path(const std::string& path);

std::unique_ptr<Output> open_parquet_output(const std::string& path, bool resume, bool overwrite);

}  // namespace lockstep::cli
