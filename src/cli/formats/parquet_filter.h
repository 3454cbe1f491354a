#pragma once

#include <filesystem>
#include <optional>

#include "base/os/fd.h"
#include "base/os/python_process.h"

namespace lockstep::cli {

bool is_parquet(int fd, const std::filesystem::path& path);

/// A run of lockstep/_convert/parquet.py, which turns Parquet into JSON Lines and back. It needs
/// pyarrow, and so the interpreter that the Python package's command passes on to this program.
class ParquetFilter {
 public:
  /// Throws InvalidArgument, with the remedy, if there is no interpreter.
  ParquetFilter(const char* action, int input, int output);

  /// Waits for its end, and throws InvalidArgument with the cause if it failed. Returns false if
  /// this program is interrupted first.
  bool wait();

 private:
  Fd errors_;
  std::optional<PythonProcess> process_;
};

}  // namespace lockstep::cli
