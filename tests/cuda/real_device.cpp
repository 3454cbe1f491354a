#include "cuda/devices.h"
#include "nvidia/nvidia.h"

namespace lockstep::gpu {

std::vector<std::string> tested_devices() { return {"gpu"}; }

std::unique_ptr<Driver> open_tested_device(const std::string& /*name*/) {
  return open_device({.name = "cuda"});
}

}  // namespace lockstep::gpu
