#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"

namespace lockstep::cli {

inline constexpr size_t kMaxRowBytes = size_t{16} << 20;

enum class InputFormat { kAuto, kJsonl, kText };

/// A line of the input that is not blank, or a prompt from the command line.
struct InputRow {
  int64_t index = 0;  ///< Among rows, from 0.
  int64_t line = 0;   ///< Among all lines, from 1. It is 0 for a prompt from the command line.
  std::string text;   ///< Of an overlong line, only the first kMaxRowBytes + 1 bytes.
  InputFormat format = InputFormat::kText;  ///< kAuto is text that nobody declared to be text.

  /// "line 3" or "prompt 3"
  std::string place() const;
  /// Of all that the row's output depends on. Side files store it.
  uint64_t digest() const;
};

/// Cuts bytes into rows, wherever the pieces happen to end. Lines end with LF, CRLF or CR.
class RowSplitter {
 public:
  RowSplitter(std::string file_name, InputFormat format)
      : file_name_(std::move(file_name)), format_(format) {}

  /// Both append to `rows`. They throw InvalidArgument if the first row shows that the file is of
  /// another kind altogether, such as UTF-16 or a JSON array.
  void feed(std::string_view bytes, std::deque<InputRow>& rows);
  void finish(std::deque<InputRow>& rows) { end_line(rows); }

 private:
  void end_line(std::deque<InputRow>& rows);

  std::string file_name_;
  InputFormat format_;
  std::string line_;
  bool after_cr_ = false;
  int64_t line_count_ = 0;
  int64_t row_count_ = 0;
};

struct InputSummary {
  int64_t rows = 0;
  uint64_t digest = 0;
};

/// A job's rows, from the command line, a file or a pipe. Throws InvalidArgument.
class Input {
 public:
  explicit Input(const std::vector<std::string>& prompts);
  /// "-" is standard input. A regular file is read through once here, for summary().
  Input(const std::string& path, InputFormat format);

  const std::string& name() const { return name_; }
  /// Of all rows. Empty for a pipe.
  const std::optional<InputSummary>& summary() const { return summary_; }

  /// The next row among those that have been read.
  std::optional<InputRow> pop();
  /// The next row, waiting for it if need be. Nothing at the end.
  std::optional<InputRow> wait_for_row();
  /// Whether pop() will never return a row again.
  bool exhausted() const { return ended_ && rows_.empty(); }

  /// The descriptor to poll before calling read_more(), or -1 if there is nothing to wait for.
  int descriptor_to_poll() const { return ended_ || !rows_.empty() ? -1 : file_.get(); }
  void read_more();

 private:
  InputSummary summarize();

  std::string name_;
  Fd file_;
  RowSplitter splitter_;
  std::deque<InputRow> rows_;
  bool ended_ = false;
  std::optional<InputSummary> summary_;
};

}  // namespace lockstep::cli
