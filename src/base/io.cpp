#include "base/io.h"

#include <fcntl.h>
#include <poll.h>

#include <cstdio>
#include <random>

#include "base/error.h"
#include "base/fd.h"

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

void replace_file(const std::filesystem::path& path, std::string_view content) {
  const std::string draft = fmt::format("{}.{:08x}.tmp", path.string(), std::random_device()());
  const Fd file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file) fail_errno("cannot create {}", path.string());
  try {
    write_all(file.get(), content, path);
    if (::fsync(file.get()) != 0 || std::rename(draft.c_str(), path.c_str()) != 0) {
      fail_errno("cannot write {}", path.string());
    }
  } catch (const Error&) {
    ::unlink(draft.c_str());
    throw;
  }
}

}  // namespace lockstep
