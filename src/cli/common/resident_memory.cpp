#include "cli/common/resident_memory.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

namespace lockstep::cli {

int64_t peak_resident_bytes() {
  int64_t total = 0;
  std::error_code ignored;  // Processes come and go.
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    if (entry.is_symlink(ignored)) continue;  // Such as /proc/self.
    std::ifstream status(entry.path() / "status");
    bool is_ours = false;
    for (std::string line; std::getline(status, line);) {
      const std::string key = line.substr(0, line.find(':'));
      const int64_t value = std::strtoll(line.c_str() + line.find(':') + 1, nullptr, 10);
      if (key == "Pid" || key == "PPid") is_ours |= value == ::getpid();
      if (key == "VmHWM" && is_ours) total += value * 1024;
    }
  }
  return total;
}

}  // namespace lockstep::cli
