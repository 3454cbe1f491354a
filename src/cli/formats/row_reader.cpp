#include "cli/formats/row_reader.h"

#include <fcntl.h>

#include "base/error.h"

namespace lockstep::cli {

RowReader::RowReader(int fd, std::unique_ptr<Splitter> splitter)
    : fd_(fd), splitter_(std::move(splitter)) {}

std::unique_ptr<RowReader> RowReader::of_parquet(int fd) {
  int ends[2];
  if (::pipe2(ends, O_CLOEXEC) != 0) fail_errno("cannot create a pipe");
  const Fd writing_end(ends[1]);
  auto reader = std::make_unique<RowReader>(ends[0], line_splitter(InputFormat::kParquet));
  reader->pipe_.reset(ends[0]);
  reader->filter_.emplace("read", fd, writing_end.get());
  return reader;
}

void RowReader::take(std::deque<InputRow>& rows) {
  while (rows.empty() && !ended_) {
    if (const std::optional<std::string> piece = decompressor_.next()) {
      splitter_->feed(*piece, rows);
    } else if (has_read_all_) {
      splitter_->finish(rows);
      ended_ = true;
    } else {
      return;
    }
  }
}

void RowReader::read_more() {
  char buffer[1 << 16];
  const ssize_t count = ::read(fd_, buffer, sizeof buffer);
  if (count > 0) {
    decompressor_.feed({buffer, static_cast<size_t>(count)});
  } else if (count == 0) {
    // A filter that fails closes its pipe too.
    if (filter_ && !filter_->wait()) return;
    decompressor_.finish();
    has_read_all_ = true;
  } else if (errno != EINTR && errno != EAGAIN) {
    fail_errno<InvalidArgument>("cannot read it");
  }
}

}  // namespace lockstep::cli
