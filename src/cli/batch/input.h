#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/os/fd.h"
#include "base/os/file_stamp.h"
#include "cli/formats/splitter.h"

namespace lockstep::cli {

class RowReader;

struct InputSummary {
  int64_t rows = 0;
  uint64_t digest = 0;

  bool operator==(const InputSummary&) const = default;
};

/// A job's rows, from the command line, a file or a pipe. Throws InvalidArgument, also if a file
/// changes while it is read.
class Input {
 public:
  explicit Input(const std::vector<std::string>& prompts);
  /// "-" is standard input. A regular file is read through once here, for summary().
  Input(const std::string& path, InputFormat format, const std::string& prompt_key);
  ~Input();

  /// Of all rows. Empty for a pipe.
  const std::optional<InputSummary>& summary() const { return summary_; }

  /// The next row among those that have been read.
  std::optional<InputRow> pop();
  /// The next row, waiting for it if need be. Nothing at the end.
  std::optional<InputRow> wait_for_row();
  /// Whether pop() will never return a row again.
  bool exhausted() const { return rows_.empty() && !reader_; }

  /// The descriptor to poll before calling read_more(), or -1 if there is nothing to wait for.
  int descriptor_to_poll() const;
  void read_more();

  /// Once it is exhausted: the rows were those of summary(), and the path still leads to them.
  void check_unchanged() const;

 private:
  void summarize();
  void take_rows();
  void check_content() const;

  std::string name_;
  std::optional<std::string> path_;
  Fd file_;
  std::optional<FileStamp> stamp_;     // Of a regular file.
  std::unique_ptr<RowReader> reader_;  // Until its end.
  std::deque<InputRow> rows_;
  InputSummary popped_;
  std::optional<InputSummary> summary_;
};

}  // namespace lockstep::cli
