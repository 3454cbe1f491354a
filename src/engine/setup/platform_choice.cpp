#include "engine/setup/platform_choice.h"

#include <cstdlib>
#include <future>

#include "base/os/host.h"
#include "base/os/log.h"
#include "base/os/plugins.h"
#include "engine/setup/platforms.h"
#include "lockstep/comm/world.h"
#include "models/model.h"

namespace lockstep::engine {
namespace {

constexpr std::string_view kCudaBackend = "nccl";

// CUDA reads the list up to its first entry that is no device, and Slurm writes NoDevFiles.
bool are_gpus_hidden() {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) return false;
  const std::string_view text = list;
  return text.empty() || text.starts_with('-') || text == "NoDevFiles";
}

// The driver's /proc would also list the GPUs that a container has not been given.
bool has_gpu_device_file() { return !usable_devices("nvidia").empty(); }

std::optional<std::string> obstacle_to_cuda(EngineOptions options) {
  if (!plugins::has_file(kCudaPlatform)) return kNoCudaPlugin;
  if (options.backend != "auto" && options.backend != kCudaBackend)
    return fmt::format("the backend {} is not the platform cuda's", options.backend);
  options.platform = kCudaPlatform;
  // Or every launched process would leave a context on the first device.
  if (options.external_launcher && !options.first_device)
    options.first_device = comm::read_launch_environment().local_rank;
  try {
    // A platform may change its thread's current device, and this thread may be a trainer's.
    const int sharers = std::async(std::launch::async, plan_engine, options).get().ranks_per_device;
    if (sharers > 1) return fmt::format("{} ranks would share a GPU, which is slow", sharers);
  } catch (const Error& error) {
    return error.what();
  }
  return std::nullopt;
}

}  // namespace

std::string choose_platform(const EngineOptions& options) {
  models::read_model_spec(options.model, options.hf_overrides);  // Its faults are not the GPU's.
  if (const std::optional<std::string> obstacle = obstacle_to_cuda(options)) {
    log::info("the platform auto is cpu: {}", *obstacle);
    return "cpu";
  }
  log::info("the platform auto is cuda: a GPU can run this job");
  return kCudaPlatform;
}

void point_out_gpu(const EngineOptions& options) {
  const bool is_first = !options.rendezvous || options.rendezvous->process == 0;
  if (options.platform != "cpu" || !is_first || are_gpus_hidden() || !has_gpu_device_file()) return;
  const bool has_plugin = plugins::has_file(kCudaPlatform);
  log::info("this engine runs on the CPU; --platform cuda would use this host's NVIDIA GPU{}",
            has_plugin ? "" : fmt::format(", but {}", kNoCudaPlugin));
}

}  // namespace lockstep::engine
