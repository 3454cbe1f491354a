#include "memory.h"

#include <c10/util/accumulate.h>
#include <malloc.h>

namespace lockstep::aten {
namespace {

int64_t bytes_in(at::ScalarType type, at::IntArrayRef sizes) {
  return c10::multiply_integers(sizes) * static_cast<int64_t>(c10::elementSize(type));
}

}  // namespace

Buffer Memory::reserve(size_t bytes) {
  const auto buffer = static_cast<Buffer>(++last_handle_);
  buffers_[buffer] = {static_cast<int64_t>(bytes)};
  return buffer;
}

void Memory::commit(Buffer buffer) {
  Allocation& allocation = buffers_.at(buffer);
  if (allocation.bytes.defined()) return;
  allocation.bytes = at::empty({allocation.size}, accelerator_.options(at::kByte));
}

// Both allocators keep what is freed, the values of past steps too.
void Memory::decommit(Buffer buffer) {
  at::Tensor& bytes = buffers_.at(buffer).bytes;
  if (!bytes.defined()) return;
  bytes.reset();
  if (accelerator_.is_host()) {
    ::malloc_trim(0);
  } else {
    accelerator_.return_cached_memory();
  }
}

at::Tensor Memory::tensor(Location start, at::ScalarType type, at::IntArrayRef sizes) const {
  const int64_t count = bytes_in(type, sizes);
  if (count == 0) return at::empty(sizes, accelerator_.options(type));
  const at::Tensor& whole = buffers_.at(start.buffer).bytes;
  TORCH_CHECK(whole.defined(), "a buffer is used before it is committed");
  return whole.narrow(0, static_cast<int64_t>(start.offset), count).view(type).view(sizes);
}

at::Tensor Memory::items(Location start, at::ScalarType type, at::IntArrayRef item_sizes) const {
  const int64_t rest = buffers_.at(start.buffer).size - static_cast<int64_t>(start.offset);
  c10::DimVector sizes{rest / bytes_in(type, item_sizes)};
  sizes.append(item_sizes.begin(), item_sizes.end());
  return tensor(start, type, sizes);
}

}  // namespace lockstep::aten
