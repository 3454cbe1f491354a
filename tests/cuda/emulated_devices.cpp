#include "cuda/devices.h"
#include "cuda/emulator/driver.h"

namespace lockstep::gpu {

std::vector<std::string> tested_devices() { return {"forwards", "reversed", "ampere"}; }

std::unique_ptr<Driver> open_tested_device(const std::string& name) {
  using emulator::EmulatedDriver;
  return std::make_unique<EmulatedDriver>(EmulatedDriver::Options{
      .settings = {.is_reversed = name == "reversed", .is_hopper = name != "ampere"}});
}

}  // namespace lockstep::gpu
