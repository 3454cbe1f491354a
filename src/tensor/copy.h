#pragma once

#include <cstddef>

#include "lockstep/tensor.h"

/// Copies between strided views. Offsets and lengths count the bytes of a view in row-major order.
/// Nothing here allocates.
namespace lockstep {

void pack(const TensorView& from, size_t offset, size_t length, std::byte* to);
void unpack(const std::byte* from, const TensorView& to, size_t offset, size_t length);

/// The views are the same or don't overlap.
void copy_bytes(const TensorView& from, const TensorView& to, size_t offset, size_t length);
inline void copy_bytes(const TensorView& from, const TensorView& to) {
  copy_bytes(from, to, 0, to.nbytes());
}

}  // namespace lockstep
