#include "cpu/runtime/mapping.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "base/error.h"
#include "base/range.h"
#include "cpu/runtime/thread_team.h"

namespace lockstep::cpu {
namespace {

constexpr size_t kHugePage = 2 << 20;
// MADV_POPULATE_WRITE of Linux 5.14 and MADV_COLLAPSE of 6.1, which older headers lack.
constexpr int kPopulate = 23;
constexpr int kCollapse = 25;

// Most systems give shared memory no huge pages unasked, but all since Linux 6.1 will collapse one
// around a small page. Returns false if there is no memory, which a write would meet as SIGBUS.
bool take_huge_pages(std::byte* start, size_t bytes) {
  for (size_t page = 0; page < bytes; page += kHugePage) ::madvise(start + page, 1, kPopulate);
  if (::madvise(start, bytes, kCollapse) != 0 && errno == EAGAIN)
    ::madvise(start, bytes, kCollapse);
  return ::madvise(start, bytes, kPopulate) == 0 || errno == EINVAL;
}

}  // namespace

Mapping::Mapping(size_t bytes)
    : size_(round_up(bytes, kHugePage)),
      reservation_(::mmap(nullptr, size_ + kHugePage, PROT_NONE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
  if (reservation_ == MAP_FAILED) fail_errno("cannot reserve {} bytes of addresses", bytes);
  const size_t misalignment = reinterpret_cast<uintptr_t>(reservation_) % kHugePage;
  data_ = static_cast<std::byte*>(reservation_) + (kHugePage - misalignment);
  advise();
}

// Both calls are only advice, so they may fail. A trainer that forks must not make our weights
// copy-on-write.
void Mapping::advise() {
  ::madvise(data_, size_, MADV_HUGEPAGE);
  ::madvise(data_, size_, MADV_DONTFORK);
}

Mapping::~Mapping() { ::munmap(reservation_, size_ + kHugePage); }

void Mapping::commit(size_t offset, size_t bytes) {
  const size_t begin = offset / kHugePage * kHugePage;
  const size_t end = round_up(offset + bytes, kHugePage);
  check_invariant(end <= size_, "a commit lies inside its buffer");
  if (::mprotect(data_ + begin, end - begin, PROT_READ | PROT_WRITE) != 0) {
    fail_errno("cannot commit {} bytes of memory", bytes);
  }
}

void Mapping::decommit() {
  if (shared_) commit(0, size_);  // Only pages that may be written can be removed.
  if (::madvise(data_, size_, shared_ ? MADV_REMOVE : MADV_DONTNEED) != 0 ||
      ::mprotect(data_, size_, PROT_NONE) != 0) {
    fail_errno("cannot give back {} bytes of memory", size_);
  }
}

// A limit on the size of files holds for those in memory too, and some sandboxes cannot empty one.
bool Mapping::can_share() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY) return false;
  void* page = ::mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) return false;
  const bool can_remove = ::madvise(page, 1, MADV_REMOVE) == 0;
  ::munmap(page, 1);
  return can_remove;
}

void Mapping::share(const SharedFile& file) {
  if (size_ == 0) return;
  if (::ftruncate(file.descriptor, static_cast<off_t>(size_)) != 0 ||
      ::mmap(data_, size_, PROT_NONE, MAP_SHARED | MAP_FIXED, file.descriptor, 0) == MAP_FAILED) {
    fail_errno("cannot share {} bytes of memory", size_);
  }
  advise();
  shared_ = {.place = file.place, .sharers = file.sharers};
}

void Mapping::populate(size_t offset, size_t bytes, ThreadTeam& team) {
  if (!shared_) return;
  constexpr int64_t kBatch = 8 * kHugePage;  // Each collapse first interrupts the other CPUs.
  const size_t first = offset / kHugePage;
  const int64_t pages = ceil_div(offset + bytes, kHugePage) - first;
  const Range own = even_share(pages, shared_->sharers, shared_->place).scaled(kHugePage);
  std::atomic<bool> has_failed = false;
  team.run([&](ThreadTeam::Member& member) {
    member.for_each(ceil_div(own.size(), kBatch), [&](int64_t batch) {
      const int64_t start = own.begin + batch * kBatch;
      const int64_t length = std::min(kBatch, own.end - start);
      if (!take_huge_pages(data_ + first * kHugePage + start, length)) has_failed = true;
    });
  });
  if (has_failed) fail("cannot commit {} bytes of shared memory", bytes);
}

}  // namespace lockstep::cpu
