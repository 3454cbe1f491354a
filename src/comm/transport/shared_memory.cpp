#include "comm/transport/shared_memory.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <map>
#include <mutex>

#include "base/error.h"

namespace lockstep::comm {
namespace {

Pages map(size_t size, int flags, int fd) {
  void* start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, flags | MAP_NORESERVE, fd, 0);
  if (start == MAP_FAILED) fail_errno("cannot map {} bytes", size);
  return {static_cast<std::byte*>(start), [size](std::byte* pages) { ::munmap(pages, size); }};
}

}  // namespace

Fd create_shared_memory(size_t size) {
  Fd memory(::memfd_create("lockstep", MFD_CLOEXEC));
  if (!memory || ::ftruncate(memory.get(), static_cast<off_t>(size)) != 0) {
    fail_errno("cannot make {} bytes of shared memory", size);
  }
  return memory;
}

Pages map_shared_memory(const Fd& memory, size_t size) {
  struct stat status{};
  if (::fstat(memory.get(), &status) != 0) fail("no descriptor was left for shared memory");
  check_invariant(static_cast<size_t>(status.st_size) == size, "all members lay out memory alike");
#if defined(__SANITIZE_THREAD__)
  // ThreadSanitizer tells memory by its address, so it would see no race between ranks that are
  // threads of one process if each had its own mapping.
  static std::mutex mutex;
  static std::map<ino_t, std::weak_ptr<std::byte>> mappings;
  const std::lock_guard lock(mutex);
  Pages pages = mappings[status.st_ino].lock();
  if (!pages) mappings[status.st_ino] = pages = map(size, MAP_SHARED, memory.get());
  return pages;
#else
  return map(size, MAP_SHARED, memory.get());
#endif
}

Pages map_private_memory(size_t size) { return map(size, MAP_PRIVATE | MAP_ANONYMOUS, -1); }

}  // namespace lockstep::comm
