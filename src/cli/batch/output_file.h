#pragma once

#include <string>

#include "base/os/fd.h"
#include "base/os/file_stamp.h"
#include "cli/batch/output.h"

namespace lockstep::cli {

/// The side file holds the job's manifest on its first line, and then a line for each output row
/// with the digests of its input. A digest is written before its row. A row counts as done if both
/// lines are whole, so a job may be cut at any byte of either file.
std::string side_file_path(const std::string& output_path);

/// A regular file that can be resumed. It is locked against other jobs from begin() on, and from
/// the start if it is being resumed.
class OutputFile : public Output {
 public:
  OutputFile(const std::string& path, bool resume, bool overwrite);

  const Json* resumed_manifest() const override { return resumed_ ? &*resumed_ : nullptr; }
  RowCounts skip_done_rows(Input& input, const ImagesDigest& images_digest) override;
  bool is_resumable() const override { return true; }
  void set_manifest(const Json& manifest) override { manifest_ = manifest; }
  void begin(const Poll& poll) override;
  void write(std::string_view text, RowDigest digest) override;
  void finish() override;

 private:
  void lock() const;
  void check_overwritable() const;
  void read_manifest();
  void check_next_row(Input& input, std::string_view digests,
                      const ImagesDigest& images_digest) const;

  std::string path_;
  std::string side_path_;
  Fd file_;
  Fd side_file_;
  std::optional<FileStamp> replaced_;  // What --overwrite found at the start.
  Json manifest_;
  std::optional<Json> resumed_;
  int64_t kept_bytes_ = 0;
  int64_t kept_side_bytes_ = 0;
};

}  // namespace lockstep::cli
