#pragma once

#include <cstdint>
#include <string>

namespace lockstep::protocol {

inline constexpr size_t kMaxRowBytes = size_t{16} << 20;

enum class InputFormat { kAuto, kJsonl, kText, kJson, kCsv, kTsv, kUnquotedTsv, kParquet };

/// A row of the input, or a prompt from the command line.
struct InputRow {
  int64_t index = 0;  ///< Among rows, from 0.
  int64_t line = 0;   ///< Where it starts, from 1. It is 0 for a prompt from the command line.
  std::string text;   ///< Of an overlong row, only the first kMaxRowBytes + 1 bytes.
  InputFormat format = InputFormat::kText;  ///< kAuto is text that nobody declared to be text.
  std::string error;                        ///< Why a table's row could not be put into JSON.

  /// Whether `text` is JSON, as it is for tables too.
  bool is_json() const { return format != InputFormat::kAuto && format != InputFormat::kText; }
  /// "line 3", "row 3" or "prompt 3"
  std::string place() const;
  /// Of all in the row that its output depends on. Side files store it.
  uint64_t digest() const;
};

}  // namespace lockstep::protocol
