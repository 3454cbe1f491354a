#include "lockstep/info.h"

#include "base/error.h"
#include "base/os/host.h"
#include "base/range.h"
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
  const int ranks = options.data_parallel_size * options.tensor_parallel_size;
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

EnginePlan plan_engine(const EngineOptions& options) {
  const EngineOptions resolved = engine::resolve_options(options, weights::ModelFiles::kConfig);
  const int ranks = options.data_parallel_size * options.tensor_parallel_size;
  const int device = options.first_device.value_or(0);
  const auto platform = engine::make_platform({.name = resolved.platform,
                                               .local_rank = options.external_launcher ? device : 0,
                                               .local_size = ranks,
                                               .device = device});
  // Only the ranks that this process starts are known to see its devices.
  const bool is_placed =
      options.external_launcher || options.distributed_executor_backend == ExecutorBackend::kRay;
  const int own_ranks = is_placed ? 1 : ranks / options.rendezvous.value_or(Rendezvous()).processes;
  const int devices = platform->traits().devices;
  const auto sharers = static_cast<int>(devices > 0 ? ceil_div(own_ranks, devices) : 1);
  EnginePlan plan = worker::plan_memory(
      models::read_model_spec(resolved.model, resolved.hf_overrides), resolved,
      worker::read_adapter_configs(resolved), *platform, platform->available_memory() / sharers);
  plan.ranks_per_device = sharers;
  plan.kernel_set = platform->kernel_sets().back();
  plan.threads = worker::threads_per_rank(options, ranks);
  return plan;
}

}  // namespace lockstep
