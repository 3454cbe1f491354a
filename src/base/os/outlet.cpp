#include "base/os/outlet.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>

#include <climits>
#include <mutex>

#include "base/error.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;

// All writers together wait for standard error this long in each period. That rides out a reader's
// short pause, and takes a fiftieth of a server's time at worst.
constexpr Clock::duration kPatience = 200ms;
constexpr Clock::duration kPatiencePeriod = 10s;

class StandardError {
 public:
  void print(std::string_view text) {
    const std::lock_guard lock(mutex_);
    const Clock::time_point start = Clock::now();
    if (start >= period_end_) {
      period_end_ = start + kPatiencePeriod;
      patience_ = kPatience;
    }
    const bool is_whole = write(text, Deadline(start + patience_));
    dropped_ = is_whole ? 0 : dropped_ + 1;
    patience_ -= std::min(patience_, Clock::now() - start);
  }

 private:
  bool write(std::string_view text, Deadline deadline) const try {
    // Made anew each time, since the host program may redirect the descriptor.
    const Outlet outlet(STDERR_FILENO, "standard error");
    if (dropped_ == 0) return outlet.write_until(text, deadline).empty();
    const std::string noted =
        fmt::format("\nlockstep: {} messages were dropped while nobody read standard error\n{}",
                    dropped_, text);
    return outlet.write_until(noted, deadline).empty();
  } catch (const Error&) {
    return false;  // There is nowhere to report that.
  }

  std::mutex mutex_;
  Clock::time_point period_end_;
  Clock::duration patience_{};
  int64_t dropped_ = 0;
};

}  // namespace

Outlet::Outlet(int fd, std::string name) : name_(std::move(name)), fd_(fd) {
  struct stat status{};
  if (::fstat(fd, &status) != 0 || S_ISREG(status.st_mode)) return;
  // Opened again, a pipe or terminal has flags that are ours alone.
  const bool is_writable = (::fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY;
  if (is_writable && (S_ISFIFO(status.st_mode) || ::isatty(fd) == 1)) {
    reopened_.reset(::open(fmt::format("/proc/self/fd/{}", fd).c_str(),
                           O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  }
  if (reopened_) fd_ = reopened_.get();
  may_block_ = is_writable && !reopened_;
}

std::string_view Outlet::write_until(std::string_view bytes, Deadline deadline) const {
  for (bool must_wait = may_block_; !bytes.empty(); must_wait = true) {
    pollfd room{fd_, POLLOUT, 0};
    if (!must_wait || ::poll(&room, 1, deadline.poll_timeout()) > 0) {
      // Where poll() finds room at all, there is room for PIPE_BUF bytes.
      const size_t size = may_block_ ? std::min<size_t>(bytes.size(), PIPE_BUF) : bytes.size();
      const ssize_t count = ::write(fd_, bytes.data(), size);
      if (count < 0 && errno != EAGAIN && errno != EINTR) fail_errno("cannot write {}", name_);
      if (count > 0) bytes.remove_prefix(count);
    }
    if (deadline.passed()) break;
  }
  return bytes;
}

void print_to_standard_error(std::string_view text) {
  static auto* const stream = new StandardError;  // Threads may write while the program exits.
  stream->print(text);
}

}  // namespace lockstep
