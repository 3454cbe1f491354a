#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <string_view>

#include "protocol/rows/input_row.h"

namespace lockstep::cli {

using protocol::InputFormat;
using protocol::InputRow;
using protocol::kMaxRowBytes;

inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
inline constexpr std::string_view kParquetSignature = "PAR1\x15";  // With a header's first byte.

/// Cuts bytes into rows, wherever the pieces happen to end.
class Splitter {
 public:
  virtual ~Splitter() = default;

  /// Both append to `rows`. They throw InvalidArgument, which does not name the file, for a fault
  /// that is more than one row's.
  virtual void feed(std::string_view bytes, std::deque<InputRow>& rows) = 0;
  virtual void finish(std::deque<InputRow>& rows) = 0;
};

/// Counts lines that end with LF, CRLF or CR.
class LineCounter {
 public:
  /// Takes the next part of a line off `bytes`, with its end if that is there. The LF of a CRLF is
  /// a part of its own.
  std::string_view take(std::string_view& bytes);
  /// Of the last part, from 1.
  int64_t line() const { return line_; }

 private:
  int64_t line_ = 0;
  char last_ = '\n';
};

/// A row for each line that is not blank.
std::unique_ptr<Splitter> line_splitter(InputFormat format);

/// A row for each item of a JSON array, or for each of several objects, however they are indented.
std::unique_ptr<Splitter> json_splitter();

/// A JSON object for each row of a table, with the keys of its header.
std::unique_ptr<Splitter> table_splitter(std::string_view first_line, InputFormat format,
                                         const std::string& prompt_key);
/// Whether the first line of a file with no telling name is a table's header, and not a prompt.
bool looks_like_header(std::string_view line);

/// One of the above, as the file's name and first line decide where `format` is kAuto.
std::unique_ptr<Splitter> any_splitter(const std::string& file_name, InputFormat format,
                                       const std::string& prompt_key);

}  // namespace lockstep::cli
