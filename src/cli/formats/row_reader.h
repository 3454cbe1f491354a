#pragma once

#include <optional>

#include "base/os/fd.h"
#include "cli/formats/decompressor.h"
#include "cli/formats/parquet_filter.h"
#include "cli/formats/splitter.h"

namespace lockstep::cli {

/// One pass over a file or a pipe, which holds little more than a row at a time. Throws
/// InvalidArgument, which does not name the file.
class RowReader {
 public:
  /// `fd` must outlive this.
  RowReader(int fd, std::unique_ptr<Splitter> splitter);
  static std::unique_ptr<RowReader> of_parquet(int fd);

  /// Appends the next few rows, if the bytes read so far hold any.
  void take(std::deque<InputRow>& rows);
  /// Whether take() will never give a row again.
  bool ended() const { return ended_; }

  int descriptor() const { return fd_; }
  /// Call it when take() gives nothing and descriptor() is readable.
  void read_more();

 private:
  int fd_;
  Fd pipe_;
  std::optional<ParquetFilter> filter_;
  Decompressor decompressor_;
  std::unique_ptr<Splitter> splitter_;
  bool has_read_all_ = false;
  bool ended_ = false;
};

}  // namespace lockstep::cli
