#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/json/json.h"
#include "cli/batch/input.h"
#include "cli/batch/job_options.h"
#include "cli/common/stream.h"

namespace lockstep::cli {

struct RowCounts {
  int64_t rows = 0;
  int64_t failed = 0;  ///< Among those.
};

/// Of what a row's bytes depend on, besides the job's manifest.
struct RowDigest {
  uint64_t row = 0;
  uint64_t images = 0;
};

/// Reads a row's images again. Throws InvalidArgument.
using ImagesDigest = std::function<uint64_t(const InputRow&)>;

/// Where a job's rows go. Nothing is created or changed before begin().
class Output {
 public:
  virtual ~Output() = default;

  /// The manifest of the job that is being resumed, or null.
  virtual const Json* resumed_manifest() const { return nullptr; }
  /// Takes the rows that an earlier run has done from `input`, and checks that they are the same.
  virtual RowCounts skip_done_rows(Input& /*input*/, const ImagesDigest& /*images_digest*/) {
    return {};
  }

  /// Whether a later run can resume this one. Only then does the manifest matter.
  virtual bool is_resumable() const { return false; }
  virtual void set_manifest(const Json& /*manifest*/) {}

  virtual void begin(const Poll& poll) = 0;
  virtual void write(std::string_view text, RowDigest digest) = 0;
  /// Returns once all rows are on the disk.
  virtual void finish() {}
  /// After finish(), if the input has no more rows.
  virtual void complete() {}
};

/// Standard output, a pipe or device, or a file with its side file. Throws InvalidArgument.
std::unique_ptr<Output> open_output(const GenerateOptions& options);

}  // namespace lockstep::cli
