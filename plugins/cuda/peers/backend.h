#pragma once

#include "runtime/stream.h"

namespace lockstep::gpu {

inline constexpr const char* kBackendName = "nccl";

/// Its calls on contiguous views of the device are only queued, and a graph can hold them.
std::unique_ptr<Backend> make_backend(const std::shared_ptr<Stream>& stream,
                                      const BackendRequest& request);

}  // namespace lockstep::gpu
