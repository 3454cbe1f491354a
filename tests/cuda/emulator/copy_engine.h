#pragma once

#include <bit>
#include <map>
#include <vector>

#include "runtime/driver.h"

namespace lockstep::gpu::emulator {

/// Where a vector of a panel really lies. The address alone decides that.
template <typename Byte>
Byte* permuted(Byte* vector) {
  const auto address = std::bit_cast<uintptr_t>(vector);
  return vector + static_cast<ptrdiff_t>((address ^ (address >> 7 & 7) << 4) - address);
}

/// Throws what a device would refuse.
BoxMap encode_map(const BoxedArray& array);

struct BoxCopy {
  std::byte* to;
  BoxMap map;
  int column;
  int line;
  int layer;

  int bytes() const;
  /// Returns the bytes that it has read.
  int run() const;
};

/// A block's barriers, and the boxes that are on their way. A box arrives only when all else that
/// its phase needs has, and someone looks.
class CopyEngine {
 public:
  explicit CopyEngine(uint64_t& copied_bytes) : copied_bytes_(copied_bytes) {}

  void init(const void* barrier, int arrivals) { phases_[barrier] = {arrivals, arrivals}; }
  void arrive(const void* barrier, int expected_bytes);
  void start(const BoxCopy& copy, const void* barrier);
  bool has_ended(const void* barrier, int parity) { return current(barrier).parity != parity; }
  /// Throws if a box could still land in the memory of the next block.
  void end_block();

 private:
  struct Phase {
    int arrivals = 0;
    int missing_arrivals = 0;
    int missing_bytes = 0;
    int parity = 0;
    std::vector<BoxCopy> copies;
  };

  Phase& current(const void* barrier);

  uint64_t& copied_bytes_;
  std::map<const void*, Phase> phases_;
};

}  // namespace lockstep::gpu::emulator
