// The platform "cuda-emulator": the CUDA platform's own code and kernels, on the CPU.

#include <lockstep/plugin/plugin.h>

#include <fstream>

#include "base/env.h"
#include "cuda/emulator/driver.h"
#include "platform.h"

namespace lockstep::gpu::emulator {
namespace {

std::unique_ptr<Platform> make_emulated_platform(const PlatformOptions& platform) {
  EmulatedDriver::Options options{
      .settings = {.is_reversed = env("LOCKSTEP_EMULATOR_REVERSED") == "1"}};
  if (const auto devices = env("LOCKSTEP_EMULATOR_DEVICES")) options.devices = std::stoi(*devices);
  options.index = choose_device(platform, options.devices);
  if (const auto path = env("LOCKSTEP_EMULATOR_LOG")) {
    options.log = [file = std::make_shared<std::ofstream>(*path, std::ios::app)](const auto& call) {
      *file << call + "\n" << std::flush;
    };
  }
  return make_platform(std::make_unique<EmulatedDriver>(std::move(options)), platform.threads);
}

}  // namespace
}  // namespace lockstep::gpu::emulator

const lockstep::Plugin* lockstep_plugin() {
  static constexpr lockstep::PlatformEntry kPlatforms[] = {
      {"cuda-emulator", lockstep::gpu::emulator::make_emulated_platform}};
  static constexpr lockstep::Plugin kPlugin{.platforms = kPlatforms};
  return &kPlugin;
}
