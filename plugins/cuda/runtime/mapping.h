#pragma once

#include <memory>
#include <vector>

#include "runtime/stream.h"

namespace lockstep::gpu {

/// Addresses on the device, of which a growing first part has memory. They outlast that memory, and
/// so do the graphs that hold them.
class Mapping {
 public:
  Mapping(std::shared_ptr<Stream> stream, size_t capacity);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  /// With all its memory.
  static std::unique_ptr<Mapping> allocate(std::shared_ptr<Stream> stream, size_t bytes);

  std::byte* data() const { return start_; }
  size_t capacity() const { return capacity_; }

  void grow_to(size_t bytes);
  /// Waits for the queued work, and gives all the memory back, unless the device is stuck.
  void decommit() noexcept;

 private:
  std::shared_ptr<Stream> stream_;
  size_t capacity_;
  std::byte* start_;
  std::vector<size_t> ends_ = {0};  // Of the pieces that were mapped.
};

}  // namespace lockstep::gpu
