#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "cli/commands.h"
#include "cli/input.h"

namespace lockstep::cli {

struct RowCounts {
  int64_t rows = 0;
  int64_t failed = 0;  ///< Among those.
};

/// Where a job's rows go. Nothing is created or changed before begin().
class Output {
 public:
  virtual ~Output() = default;

  /// The manifest of the job that is being resumed, or null.
  virtual const Json* resumed_manifest() const { return nullptr; }
  /// Takes the rows that an earlier run has done from `input`, and checks that they are the same.
  virtual RowCounts skip_done_rows(Input& /*input*/) { return {}; }

  /// Whether a later run can resume this one. Only then does the manifest matter.
  virtual bool is_resumable() const { return false; }
  virtual void set_manifest(const Json& /*manifest*/) {}

  virtual void begin() {}
  /// `row_digest` is that of the input row.
  virtual void write(std::string_view text, uint64_t row_digest) = 0;
  /// Returns once all rows are on the disk.
  virtual void finish() {}
};

/// Standard output, a pipe or device, or a file with its side file. Throws InvalidArgument if the
/// job's files cannot be written, or if writing them would destroy something.
std::unique_ptr<Output> open_output(const GenerateOptions& options);

/// Writes a whole file, or standard output for "-".
void write_report(const std::string& path, std::string_view text);

}  // namespace lockstep::cli
