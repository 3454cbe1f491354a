#pragma once

#include <memory>
#include <unordered_map>

#include "cpu/runtime/mapping.h"
#include "lockstep/plugin/program.h"

namespace lockstep::cpu {

/// The mappings behind a platform's buffer handles.
class Memory {
 public:
  Buffer reserve(size_t bytes) {
    const auto buffer = static_cast<Buffer>(++last_handle_);
    mappings_.emplace(buffer, std::make_unique<Mapping>(bytes));
    return buffer;
  }

  void release(Buffer buffer) { mappings_.erase(buffer); }
  Mapping& mapping(Buffer buffer) const { return *mappings_.at(buffer); }

  template <typename T = std::byte>
  T* address(Location location) const {
    return reinterpret_cast<T*>(mapping(location.buffer).data() + location.offset);
  }

 private:
  std::unordered_map<Buffer, std::unique_ptr<Mapping>> mappings_;
  uint64_t last_handle_ = 0;
};

}  // namespace lockstep::cpu
