#include "engine/setup/platforms.h"

#include <fmt/format.h>

#include "base/error.h"
#include "base/os/plugins.h"
#include "cpu/cpu_platform.h"
#include "lockstep/platform_backends.h"
#include "lockstep/plugin/gpu_traits.h"

namespace lockstep::engine {

std::unique_ptr<Platform> make_platform(const PlatformOptions& options) {
  if (options.name == "cpu") return cpu::make_platform(options);
  if (const PlatformEntry* entry = plugins::find_platform(options.name))
    return entry->create(options);
  if (options.name == kCudaPlatform) fail<InvalidArgument>("{}", kNoCudaPlugin);
  fail<InvalidArgument>(
      "the platform \"{}\" is unknown; these are known: {}. LOCKSTEP_PLUGIN_PATH adds folders of "
      "plugins",
      options.name, fmt::join(platform_names(), ", "));
}

std::unique_ptr<Platform> make_gpu_stand_in() { return cpu::make_platform({}, gpu_traits()); }

Roofline measure_cpu(int threads, Dtype matrices) {
  return cpu::measure_roofline(threads, matrices);
}

std::vector<std::string> platform_names() {
  std::vector<std::string> names = plugins::platform_names();
  names.insert(names.begin(), "cpu");
  return names;
}

}  // namespace lockstep::engine

namespace lockstep {

std::unique_ptr<Platform> make_cpu_platform(const PlatformOptions& options) {
  return cpu::make_platform(options);
}

comm::GroupOptions platform_backends(const PlatformOptions& platform) {
  const std::shared_ptr<Platform> instance = engine::make_platform(platform);
  const auto hook = [instance](const BackendRequest& request) {
    return instance->create_backend(request);
  };
  return {.backend = instance->traits().backend, .create_backend = hook};
}

}  // namespace lockstep
