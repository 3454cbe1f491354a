#include "accelerator.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstring>

#include "vendor.h"

namespace lockstep::aten {
namespace {

at::Device find_device(int index) {
  const c10::DeviceType type = vendor().device_type;
  if (type == at::kCPU) return type;
  const int count = c10::impl::VirtualGuardImpl(type).deviceCount();
  if (count == 0) {
    throw InvalidArgument(c10::str("the platform ", vendor().platform,
                                   " finds no device; check the driver and the visible devices"));
  }
  if (index < 0 || index >= count) {
    throw InvalidArgument(c10::str("this rank needs device ", index, " of the platform ",
                                   vendor().platform, ", but its process sees only ", count,
                                   "; each rank of a host takes a device of its own"));
  }
  at::globalContext().lazyInitDevice(type);
  return {type, static_cast<c10::DeviceIndex>(index)};
}

}  // namespace

Accelerator::Accelerator(int index) : device_(find_device(index)) {}

// A copy from pageable memory would wait for the stream.
at::Tensor Accelerator::upload(const void* values, int64_t count, at::ScalarType type) const {
  const at::Tensor staged = at::empty({count}, at::dtype(type).pinned_memory(!is_host()));
  if (count > 0) std::memcpy(staged.data_ptr(), values, staged.nbytes());
  return staged.to(options(type), /*non_blocking=*/true);
}

void Accelerator::synchronize() const {
  if (is_host()) return;
  const c10::impl::VirtualGuardImpl streams(device_.type());
  streams.synchronizeStream(streams.getStream(device_));
}

size_t Accelerator::free_memory() const {
  return_cached_memory();
  return c10::getDeviceAllocator(device_.type())->getMemoryInfo(device_.index()).first;
}

void Accelerator::return_cached_memory() const {
  c10::getDeviceAllocator(device_.type())->emptyCache();
}

}  // namespace lockstep::aten
