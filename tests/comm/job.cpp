#include "job.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <thread>

#include "base/env.h"
#include "support/plugin_folder.h"

namespace {

thread_local int64_t allocations = 0;
thread_local int64_t failing_allocation = 0;

}  // namespace

void* operator new(size_t size) {
  void* memory = ++allocations == failing_allocation ? nullptr : std::malloc(size);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void* operator new(size_t size, const std::nothrow_t&) noexcept { return std::malloc(size); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace lockstep::comm {

void run_threads(int size, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&body, rank] {
      try {
        body(rank);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << " threw: " << error.what();
      }
    });
  }
}

void run_job(int size, const std::function<void(World&)>& body, WorldOptions options) {
  const StoreServer store;
  options.port = store.port();
  options.size = size;
  options.timeout = std::min(options.timeout, kGenerous);
  run_threads(size, [&](int rank) {
    WorldOptions own = options;
    own.rank = rank;
    World world(own);
    body(world);
  });
}

std::vector<int> all_ranks(const World& world) {
  std::vector<int> ranks(world.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

Group whole_group(World& world, const std::string& backend) {
  return {world, all_ranks(world), "all", {.backend = backend}};
}

std::vector<std::string> host_backends() {
#if defined(__SANITIZE_THREAD__)
  return {"shm"};
#else
  return {"shm", "gloo"};
#endif
}

bool long_tests() { return env("LOCKSTEP_TEST_LONG") == "1"; }

ScopedEnv::ScopedEnv(const char* name, const std::string& value) : name_(name), saved_(env(name)) {
  ::setenv(name, value.c_str(), 1);
}

ScopedEnv::~ScopedEnv() { saved_ ? ::setenv(name_, saved_->c_str(), 1) : ::unsetenv(name_); }

std::string test_plugin_folder(const std::string& name) {
  return plugin_folder("comm/plugins/" + name);
}

int64_t private_mapped_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (word != "VmData:" && status) status >> word;
  int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

Holdings Holdings::now() {
  namespace fs = std::filesystem;
  Holdings holdings{std::ranges::distance(fs::directory_iterator("/proc/self/fd"))};
  for (const auto& task : fs::directory_iterator("/proc/self/task")) {
    // A thread stays in the list for a moment after it was joined, but without its memory.
    if (std::ifstream(task.path() / "statm").get() > '0') ++holdings.threads;
  }
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:lockstep") != std::string::npos) ++holdings.shared_mappings;
  }
  return holdings;
}

void PrintTo(const Holdings& holdings, std::ostream* out) {
  *out << holdings.descriptors << " descriptors, " << holdings.threads << " threads, "
       << holdings.shared_mappings << " shared mappings";
}

int64_t allocation_count() { return allocations; }
void fail_allocation(int64_t count) { failing_allocation = count; }

}  // namespace lockstep::comm
