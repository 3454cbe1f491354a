#include "base/os/file.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>

#include "base/error.h"
#include "base/os/fd.h"

namespace lockstep {
namespace {

std::filesystem::path locate_prefix() {
  Dl_info info{};
  link_map* object = nullptr;
  ::dladdr1(reinterpret_cast<void*>(&locate_prefix), &info, reinterpret_cast<void**>(&object),
            RTLD_DL_LINKMAP);
  // The main program has no name in the loader's list.
  const bool in_library = object != nullptr && *object->l_name != '\0';
  std::error_code ignored;
  const auto file =
      std::filesystem::canonical(in_library ? object->l_name : "/proc/self/exe", ignored);
  return file.parent_path().parent_path();
}

// Resolved at load, before the host can leave the directory that a relative name refers to.
const std::filesystem::path kInstallPrefix = locate_prefix();

}  // namespace

std::optional<std::string> read_file(const std::filesystem::path& path) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && errno == ENOENT) return std::nullopt;
  if (!file) fail_errno("cannot open {}", path.string());
  std::string content;
  char buffer[1 << 16];
  while (const ssize_t count = ::read(file.get(), buffer, sizeof buffer)) {
    if (count < 0 && errno != EINTR) fail_errno("cannot read {}", path.string());
    if (count > 0) content.append(buffer, count);
  }
  return content;
}

std::filesystem::path install_prefix() { return kInstallPrefix; }

}  // namespace lockstep
