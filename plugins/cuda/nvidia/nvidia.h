#pragma once

#include <lockstep/plugin/platform.h>

#include "nvidia/context.h"
#include "runtime/driver.h"

/// The only code that calls NVIDIA's libraries.
namespace lockstep::gpu {

/// Throws InvalidArgument if there is no device for this rank, or if it is too old.
std::unique_ptr<Driver> open_device(const PlatformOptions& options);

/// Null if cuBLASLt cannot be loaded.
std::unique_ptr<Library> open_cublas(const Context& context, cudaStream_t stream);

std::unique_ptr<Link> connect_nccl(const Context& context, cudaStream_t stream,
                                   const BackendRequest& request);

}  // namespace lockstep::gpu
