#pragma once

#include <lockstep/plugin/program.h>

#include <map>

#include "accelerator.h"

namespace lockstep::aten {

/// The platform's buffers. ATen cannot reserve addresses, so a buffer is allocated whole at its
/// first commit. Nobody keeps a tensor on one between calls, which is why handles survive sleep.
class Memory {
 public:
  explicit Memory(const Accelerator& accelerator) : accelerator_(accelerator) {}

  Buffer reserve(size_t bytes);
  void commit(Buffer buffer);
  void decommit(Buffer buffer);
  void forget(Buffer buffer) noexcept { buffers_.erase(buffer); }

  /// A row-major tensor that starts there.
  at::Tensor tensor(Location start, at::ScalarType type, at::IntArrayRef sizes) const;
  /// As many such items as fit between there and the end of the buffer.
  at::Tensor items(Location start, at::ScalarType type, at::IntArrayRef item_sizes) const;
  at::Tensor bytes(Location start, size_t count) const {
    return tensor(start, at::kByte, {static_cast<int64_t>(count)});
  }

 private:
  struct Allocation {
    int64_t size = 0;
    at::Tensor bytes;
  };

  const Accelerator& accelerator_;
  std::map<Buffer, Allocation> buffers_;
  uint64_t last_handle_ = 0;
};

}  // namespace lockstep::aten
