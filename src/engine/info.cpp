#include "lockstep/info.h"

#include "base/error.h"
#include "base/os/host.h"
#include "engine/setup/options.h"
#include "engine/setup/platforms.h"
#include "lockstep/comm/group.h"
#include "worker/resource_plan.h"

namespace lockstep {

SystemInfo system_info() {
  const std::vector<std::string> kernel_sets =
      engine::make_platform({.name = "cpu"})->kernel_sets();
  return {.version = LOCKSTEP_VERSION,
          .kernel_set = kernel_sets.back(),
          .kernel_sets = kernel_sets,
          .platforms = engine::platform_names(),
          .backends = comm::known_backends(),
          .cpus = allowed_cpus(),
          .available_memory_bytes = available_host_memory()};
}

Roofline measure_roofline(const EngineOptions& options) {
  engine::validate_layout(options);
  const int ranks = options.world_size();
  if (options.platform != "cpu") {
    const PlatformOptions first{.name = options.platform,
                                .device = options.first_device.value_or(0)};
    if (const std::optional<Roofline> one = engine::make_platform(first)->measure_roofline())
      return {.bytes_per_second = ranks * one->bytes_per_second, .flops = ranks * one->flops};
    fail<InvalidArgument>("the platform {} cannot measure its roofline", options.platform);
  }
  const weights::Precision precision(options);
  return engine::measure_cpu(std::max(ranks * worker::threads_per_rank(options, ranks), 1),
                             precision.is_int8 ? Dtype::kI8 : precision.compute);
}

}  // namespace lockstep
