#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "base/os/fd.h"

/// System calls made whole: they go on after a signal or a partial transfer, and throw an Error
/// that names `path`.
namespace lockstep {

/// Returns the number of bytes read, which is short only at the end of the file.
size_t read_at(int fd, int64_t offset, std::span<std::byte> out, const std::filesystem::path& path);

void write_all(int fd, std::string_view bytes, const std::filesystem::path& path);

/// A new file that takes the place of `path` once it is whole, or else is deleted. A reader sees
/// the old content or the new, also after a crash.
class Draft {
 public:
  explicit Draft(std::filesystem::path path);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  int descriptor() const { return file_.get(); }
  void commit();

 private:
  std::filesystem::path path_;
  std::string name_;
  Fd file_;  // Until the commit.
};

void replace_file(const std::filesystem::path& path, std::string_view content);

}  // namespace lockstep
