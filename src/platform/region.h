#pragma once

#include "lockstep/plugin/platform.h"

namespace lockstep {

/// Owns a buffer of a platform, of which a growing first part is committed.
class Region {
 public:
  Region(Platform& platform, MemoryTag tag, size_t capacity)
      : platform_(platform), buffer_(platform.reserve(tag, capacity)), capacity_(capacity) {}
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region() { platform_.release(buffer_); }

  Location start() const { return {buffer_, 0}; }

  /// Makes the first `bytes` usable.
  void grow_to(size_t bytes) {
    if (bytes <= committed_) return;
    platform_.commit(start() + committed_, bytes - committed_);
    committed_ = bytes;
  }

  void grow_to_capacity() { grow_to(capacity_); }

  void decommit() {
    platform_.decommit(buffer_);
    committed_ = 0;
  }

 private:
  Platform& platform_;
  Buffer buffer_;
  size_t capacity_;
  size_t committed_ = 0;
};

}  // namespace lockstep
