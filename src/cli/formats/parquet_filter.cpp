#include "cli/formats/parquet_filter.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <vector>

#include "base/ascii.h"
#include "base/error.h"
#include "base/os/io.h"
#include "cli/common/signals.h"
#include "cli/formats/splitter.h"

namespace lockstep::cli {
namespace {

std::string last_line(int fd) {
  std::string text(::lseek(fd, 0, SEEK_END), '\0');
  read_at(fd, 0, std::as_writable_bytes(std::span(text)), "pyarrow's messages");
  const std::string_view lines = trim(text);
  return std::string(lines.substr(lines.rfind('\n') + 1));
}

}  // namespace

bool is_parquet(int fd, const std::filesystem::path& path) {
  std::string head(kParquetSignature.size(), '\0');
  read_at(fd, 0, std::as_writable_bytes(std::span(head)), path);
  return head == kParquetSignature;
}

ParquetFilter::ParquetFilter(const char* action, int input, int output)
    : errors_(::memfd_create("lockstep-parquet", MFD_CLOEXEC)) {
  if (!PythonProcess::is_possible()) {
    fail<InvalidArgument>(
        "Parquet needs the Python package's command, since pyarrow reads and writes it: run `pip "
        "install '.[parquet]'` in Lockstep's source, and then `python -m lockstep generate`");
  }
  if (!errors_) fail_errno("cannot start pyarrow");
  process_.emplace(std::vector<std::string>{"lockstep._convert.parquet", action},
                   PythonProcess::Streams{input, output, errors_.get()});
}

bool ParquetFilter::wait() {
  constexpr int kPauseMilliseconds = 5;
  std::optional<int> ended;
  while (!(ended = process_->status())) {
    if (interrupt_status() != 0) return false;
    ::poll(nullptr, 0, kPauseMilliseconds);
  }
  const int status = *ended;
  if (WIFSIGNALED(status)) fail<InvalidArgument>("pyarrow died of signal {}", WTERMSIG(status));
  if (status != 0) throw InvalidArgument(last_line(errors_.get()));
  return true;
}

}  // namespace lockstep::cli
