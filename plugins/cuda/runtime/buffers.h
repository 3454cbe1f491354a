#pragma once

#include <lockstep/plugin/program.h>

#include <map>

#include "runtime/mapping.h"

namespace lockstep::gpu {

/// The platform's buffers, by their handles.
class Buffers {
 public:
  Buffer add(std::unique_ptr<Mapping> mapping) {
    return mappings_.emplace(Buffer{++last_handle_}, std::move(mapping)).first->first;
  }

  void remove(Buffer buffer) { mappings_.erase(buffer); }
  Mapping& at(Buffer buffer) const { return *mappings_.at(buffer); }

  std::byte* address(Location location) const {
    return at(location.buffer).data() + location.offset;
  }

 private:
  std::map<Buffer, std::unique_ptr<Mapping>> mappings_;
  uint64_t last_handle_ = 0;
};

/// A matrix is stored row by row, with padded() strides. A vector is stored as float32, whatever it
/// is rounded to.
constexpr Dtype stored_dtype(Dtype dtype, int axes) { return axes == 1 ? Dtype::kF32 : dtype; }

}  // namespace lockstep::gpu
