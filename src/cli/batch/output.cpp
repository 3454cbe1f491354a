#include "cli/batch/output.h"

#include <fcntl.h>
#include <poll.h>

#include <filesystem>

#include "base/error.h"
#include "base/os/fd.h"
#include "base/os/outlet.h"
#include "cli/batch/job_files.h"
#include "cli/batch/output_file.h"
#include "cli/batch/parquet_output.h"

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

class StreamOutput final : public Output {
 public:
  StreamOutput(const std::string& path, Poll poll)
      : poll_(std::move(poll)),
        file_(open_stream(path, poll_)),
        outlet_(file_.get(), stream_name(path)) {}

  void begin(const Poll& poll) override { poll_ = poll; }

  // It polls by the clock, since a reader that takes each row just in time delays a failure too.
  void write(std::string_view text, RowDigest /*digest*/) override {
    while (true) {
      text = outlet_.write_until(text, next_poll_);
      if (text.empty()) return;
      poll_();
      next_poll_ = Deadline::after(kPollInterval);
    }
  }

 private:
  Poll poll_;
  Fd file_;
  Outlet outlet_;
  Deadline next_poll_ = Deadline::after(kPollInterval);
};

}  // namespace

std::unique_ptr<Output> open_output(const GenerateOptions& options) {
  const std::string path = options.output.value_or("-");
  if (wants_parquet(path, options.resume)) {
    return open_parquet_output(path, options.resume, options.overwrite);
  }
  if (!is_stream(path))
    return std::make_unique<OutputFile>(path, options.resume, options.overwrite);
  if (options.resume) fail<InvalidArgument>("--resume needs a regular file after -o");
  return std::make_unique<StreamOutput>(path, [] {});
}

void write_report(const std::string& stream, std::string_view text, const Poll& poll) {
  StreamOutput(stream, poll).write(text, {});
}

}  // namespace lockstep::cli
