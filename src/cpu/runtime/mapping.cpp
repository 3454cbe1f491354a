#include "cpu/runtime/mapping.h"

#include <sys/mman.h>

#include "base/error.h"
#include "base/range.h"

namespace lockstep::cpu {
namespace {

constexpr size_t kHugePage = 2 << 20;

}  // namespace

Mapping::Mapping(size_t bytes)
    : size_(round_up(bytes, kHugePage)),
      reservation_(::mmap(nullptr, size_ + kHugePage, PROT_NONE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
  if (reservation_ == MAP_FAILED) fail_errno("cannot reserve {} bytes of addresses", bytes);
  const size_t misalignment = reinterpret_cast<uintptr_t>(reservation_) % kHugePage;
  data_ = static_cast<std::byte*>(reservation_) + (kHugePage - misalignment);
  // Both calls are only advice, so they may fail. A trainer that forks must not make our weights
  // copy-on-write.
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
  if (::madvise(data_, size_, MADV_DONTNEED) != 0 || ::mprotect(data_, size_, PROT_NONE) != 0) {
    fail_errno("cannot give back {} bytes of memory", size_);
  }
}

}  // namespace lockstep::cpu
