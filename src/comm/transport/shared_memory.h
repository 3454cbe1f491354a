#pragma once

#include <cstddef>
#include <memory>

#include "base/os/fd.h"

namespace lockstep::comm {

/// Zeroed pages that are committed as they are touched, and unmapped with the last copy.
using Pages = std::shared_ptr<std::byte>;

/// A memfd: it has no name that could outlive its processes, and /dev/shm doesn't limit it.
Fd create_shared_memory(size_t size);
Pages map_shared_memory(const Fd& memory, size_t size);
Pages map_private_memory(size_t size);

}  // namespace lockstep::comm
