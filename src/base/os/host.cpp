#include "base/os/host.h"

#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/env.h"
#include "base/hash.h"
#include "base/range.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// The first number of a file, or the one after the word `key`. "max" and -1 mean no limit.
std::optional<int64_t> read_number(const fs::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  std::string word;
  while (!key.empty() && word != key && file) file >> word;
  int64_t number = 0;
  if (!(file >> number) || number < 0) return std::nullopt;
  return number;
}

// This process's cgroup and its ancestors, in both versions of the interface: any may set a limit.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, path)) {
    const bool listed = (',' + controllers + ',').find(',' + controller + ',') != std::string::npos;
    if (!controllers.empty() && !listed) continue;
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const fs::path& part : fs::path(path).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

std::optional<int64_t> cpu_quota(const fs::path& folder) {
  int64_t quota = read_number(folder / "cpu.cfs_quota_us").value_or(0);
  int64_t period = read_number(folder / "cpu.cfs_period_us").value_or(0);
  std::ifstream(folder / "cpu.max") >> quota >> period;
  if (quota <= 0 || period <= 0) return std::nullopt;
  return ceil_div(quota, period);
}

std::optional<int64_t> memory_headroom(const fs::path& folder) {
  const bool is_v1 = fs::exists(folder / "memory.limit_in_bytes");
  auto limit = read_number(folder / (is_v1 ? "memory.limit_in_bytes" : "memory.max"));
  // Past this one the kernel throttles the job.
  if (const auto high = read_number(folder / "memory.high"))
    limit = std::min(*high, limit.value_or(*high));
  if (!limit) return std::nullopt;
  int64_t used =
      read_number(folder / (is_v1 ? "memory.usage_in_bytes" : "memory.current")).value_or(0);
  // The page cache counts as used, but gives way.
  for (const std::string list : {"inactive_file", "active_file"}) {
    used -= read_number(folder / "memory.stat", is_v1 ? "total_" + list : list).value_or(0);
  }
  return *limit - std::clamp<int64_t>(used, 0, *limit);
}

}  // namespace

int allowed_cpus(const fs::path& root) {
  cpu_set_t mask;
  const bool known = ::sched_getaffinity(0, sizeof mask, &mask) == 0;
  int64_t cpus = known ? CPU_COUNT(&mask) : std::max<int>(1, std::thread::hardware_concurrency());
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    cpus = std::min(cpus, cpu_quota(folder).value_or(cpus));
  }
  return static_cast<int>(cpus);
}

uint64_t affinity_hash() {
  cpu_set_t mask{};
  ::sched_getaffinity(0, sizeof mask, &mask);
  return hash_bytes({reinterpret_cast<const char*>(&mask), sizeof mask}).low;
}

std::vector<uint64_t> usable_devices(std::string_view stem) {
  std::vector<uint64_t> numbers;
  std::error_code missing;
  const fs::path folder = env("LOCKSTEP_DEV_DIR").value_or("/dev");
  for (const fs::path& file : fs::directory_iterator(folder, missing)) {
    const std::string name = file.filename();
    if (!name.starts_with(stem) || name.find_first_of("0123456789") != stem.size()) continue;
    // Like open(), access() asks the cgroup, but it does not wake the device.
    struct stat status{};
    if (::access(file.c_str(), R_OK | W_OK) == 0 && ::stat(file.c_str(), &status) == 0) {
      numbers.push_back(status.st_rdev);
    }
  }
  return numbers;
}

uint64_t visible_devices_hash() {
  uint64_t sum = 0;  // The order of the devices and variables doesn't count.
  // Slurm confines each task to its own GPUs, and then numbers those from 0 in every task.
  for (const char* stem : {"nvidia", "davinci"}) {
    for (const uint64_t number : usable_devices(stem))
      sum += hash_bytes(std::to_string(number)).low;
  }
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view assignment = *entry;
    if (assignment.substr(0, assignment.find('=')).ends_with("_VISIBLE_DEVICES"))
      sum += hash_bytes(assignment).low;
  }
  return sum;
}

int64_t available_host_memory(const fs::path& root) {
  const auto kibibytes = read_number(root / "proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : std::numeric_limits<int64_t>::max();
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    bytes = std::min(bytes, memory_headroom(folder).value_or(bytes));
  }
  return bytes;
}

}  // namespace lockstep
