#include "base/os/report_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/os/fd.h"
#include "base/os/io.h"

namespace lockstep {

void ReportKind::check_replaceable(const std::filesystem::path& path) const {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) return;
  if (!S_ISREG(status.st_mode)) fail<InvalidArgument>("{} is not a regular file", path.string());
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) fail_errno<InvalidArgument>("cannot open {}", path.string());
  std::string head(start.size(), '\0');
  head.resize(read_at(file.get(), 0, std::as_writable_bytes(std::span(head)), path));
  if (start.starts_with(head)) return;
  fail<InvalidArgument>("{} exists and is not {}; delete it, or choose another name", path.string(),
                        name);
}

void ReportKind::write(const std::filesystem::path& path, std::string_view content) const {
  check_replaceable(path);
  const Fd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file) fail_errno("cannot write {}", path.string());
  write_all(file.get(), content, path);
}

}  // namespace lockstep
