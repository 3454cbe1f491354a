#include "base/os/file_stamp.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <thread>

#include "base/error.h"
#include "base/os/fd.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

int64_t nanoseconds_of(const timespec& time) { return time.tv_sec * 1'000'000'000 + time.tv_nsec; }

FileStamp stamp_of(const struct stat& status) {
  return {status.st_dev, status.st_ino, status.st_size, nanoseconds_of(status.st_mtim),
          nanoseconds_of(status.st_ctim)};
}

// Network file systems refuse leases for reasons of their own, with the error that means a writer.
bool is_on_local_file_system(int fd) {
  constexpr uint32_t kLocal[] = {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, TMPFS_MAGIC,
                                 OVERLAYFS_SUPER_MAGIC};
  struct statfs system{};
  return ::fstatfs(fd, &system) == 0 &&
         std::ranges::count(kLocal, static_cast<uint32_t>(system.f_type)) > 0;
}

bool is_open_for_writing(const fs::path& path) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  return file && ReadLease(file.get()).met_writer();
}

}  // namespace

std::optional<FileStamp> FileStamp::of(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) == 0) return stamp_of(status);
  if (errno == ENOENT || errno == ENOTDIR) return std::nullopt;
  fail_errno<ModelError>("cannot open {}", path.string());
}

FileStamp FileStamp::of(int fd, const fs::path& path) {
  struct stat status{};
  if (::fstat(fd, &status) != 0) fail_errno("cannot read {}", path.string());
  return stamp_of(status);
}

void FileStamp::settle() const {
  constexpr std::chrono::milliseconds kTwoTicks(20);
  const auto age =
      std::chrono::system_clock::now().time_since_epoch() - std::chrono::nanoseconds(changed_ns);
  if (std::chrono::abs(age) < kTwoTicks) std::this_thread::sleep_for(kTwoTicks - age);
}

void FileStamps::add(const fs::path& path) {
  const auto [entry, is_new] = stamps_.emplace(path, FileStamp::of(path));
  if (is_new && entry->second) entry->second->settle();
}

void FileStamps::check_unchanged() const {
  for (const auto& [path, stamp] : stamps_) {
    // In this order, a writer that closes the file between the two is still seen.
    const bool has_writer = stamp && is_open_for_writing(path);
    if (!has_writer && FileStamp::of(path) == stamp) continue;
    fail<ModelError>("{} {} while it was being read; try again once it has been saved",
                     path.string(), has_writer ? "was open for writing" : "changed");
  }
}

ReadLease::ReadLease(int fd) {
  // A writer's arrival is signalled, by default with SIGIO, which would end the process.
  if (!is_on_local_file_system(fd) || ::fcntl(fd, F_SETSIG, SIGURG) != 0) return;
  if (::fcntl(fd, F_SETLEASE, F_RDLCK) == 0) {
    held_ = fd;
  } else {
    met_writer_ = errno == EAGAIN;
  }
}

ReadLease::~ReadLease() {
  if (held_ >= 0) ::fcntl(held_, F_SETLEASE, F_UNLCK);
}

}  // namespace lockstep
