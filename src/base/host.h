#pragma once

#include <cstdint>
#include <filesystem>

namespace lockstep {

/// The CPUs that affinity and the cgroup's quota let this process use. `root` holds proc/ and sys/.
int allowed_cpus(const std::filesystem::path& root = "/");

/// Equal for processes that may run on the same CPUs.
uint64_t affinity_hash();

/// Equal for processes that see the same accelerators: those with the same values for every
/// variable such as CUDA_VISIBLE_DEVICES.
uint64_t visible_devices_hash();

/// The bytes that this process could take without swapping or passing its cgroup's limit.
int64_t available_host_memory(const std::filesystem::path& root = "/");

}  // namespace lockstep
