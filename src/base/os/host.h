#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

namespace lockstep {

/// The CPUs that affinity and the cgroup's quota let this process use. `root` holds proc/ and sys/.
int allowed_cpus(const std::filesystem::path& root = "/");

/// Equal for processes that may run on the same CPUs.
uint64_t affinity_hash();

/// The host's own numbers of the devices /dev/<stem>0, /dev/<stem>1 and so on that this process may
/// use. A cgroup or a container narrows those. LOCKSTEP_DEV_DIR stands in for /dev.
std::vector<uint64_t> usable_devices(std::string_view stem);

/// Equal for processes that see the same accelerators: those that may use the same devices, and
/// have the same values for every variable such as CUDA_VISIBLE_DEVICES.
uint64_t visible_devices_hash();

/// The bytes that this process could take without swapping, or being throttled or killed by its
/// cgroup.
int64_t available_host_memory(const std::filesystem::path& root = "/");

}  // namespace lockstep
