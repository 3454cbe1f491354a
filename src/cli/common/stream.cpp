#include "cli/common/stream.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <filesystem>

#include "base/error.h"

namespace lockstep::cli {
namespace {

constexpr std::chrono::milliseconds kPollInterval{100};

std::string stream_name(const std::string& path) { return path == "-" ? "standard output" : path; }

Fd open_stream(const std::string& path, const Poll& poll) {
  while (true) {
    const std::optional<int> own = own_descriptor(path);
    Fd stream(own ? ::fcntl(*own, F_DUPFD_CLOEXEC, 0)
                  : ::open(path.c_str(), O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
    if (stream) return stream;
    const bool lacks_reader = errno == ENXIO && std::filesystem::is_fifo(path);
    if (!lacks_reader) fail_errno<InvalidArgument>("cannot write {}", stream_name(path));
    poll();
    ::poll(nullptr, 0, kPollInterval.count());
  }
}

}  // namespace

std::optional<int> own_descriptor(const std::string& path) {
  if (path == "-" || path == "/dev/stdout") return STDOUT_FILENO;
  if (path == "/dev/stderr") return STDERR_FILENO;
  return std::nullopt;
}

bool is_stream(const std::string& path) {
  std::error_code ignored;
  return own_descriptor(path) || std::filesystem::is_other(path, ignored);
}

Stream::Stream(const std::string& path, const Poll& poll)
    : file_(open_stream(path, poll)),
      outlet_(file_.get(), stream_name(path)),
      next_poll_(Deadline::after(kPollInterval)) {}

// It polls by the clock, since a reader that takes each row just in time delays a failure too.
void Stream::write(std::string_view text, const Poll& poll) {
  while (true) {
    text = outlet_.write_until(text, next_poll_);
    if (text.empty()) return;
    poll();
    next_poll_ = Deadline::after(kPollInterval);
  }
}

void write_report(const std::string& stream, std::string_view text, const Poll& poll) {
  Stream(stream, poll).write(text, poll);
}

}  // namespace lockstep::cli
