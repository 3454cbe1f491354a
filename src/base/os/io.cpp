#include "base/os/io.h"

#include <fcntl.h>
#include <poll.h>

#include <cstdio>
#include <random>

#include "base/error.h"

namespace lockstep {

size_t read_at(int fd, int64_t offset, std::span<std::byte> out,
               const std::filesystem::path& path) {
  size_t done = 0;
  while (done < out.size()) {
    const ssize_t count =
        ::pread(fd, out.data() + done, out.size() - done, offset + static_cast<int64_t>(done));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) fail_errno("cannot read {}", path.string());
    if (count > 0) done += count;
  }
  return done;
}

void write_all(int fd, std::string_view bytes, const std::filesystem::path& path) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(fd, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno == EAGAIN) {  // Our parent may have left a pipe non-blocking.
      pollfd room{fd, POLLOUT, 0};
      ::poll(&room, 1, -1);
    } else if (errno != EINTR) {
      fail_errno("cannot write {}", path.string());
    }
  }
}

Draft::Draft(std::filesystem::path path)
    : path_(std::move(path)),
      name_(fmt::format("{}.{:08x}.tmp", path_.string(), std::random_device()())),
      file_(::open(name_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (!file_) fail_errno("cannot create {}", path_.string());
}

Draft::~Draft() {
  if (file_) ::unlink(name_.c_str());
}

void Draft::commit() {
  if (::fsync(file_.get()) != 0 || std::rename(name_.c_str(), path_.c_str()) != 0) {
    fail_errno("cannot write {}", path_.string());
  }
  file_.reset();
}

void replace_file(const std::filesystem::path& path, std::string_view content) {
  Draft draft(path);
  write_all(draft.descriptor(), content, path);
  draft.commit();
}

}  // namespace lockstep
