#include <lockstep/plugin/plugin.h>

#include "nvidia/nvidia.h"
#include "platform.h"

const lockstep::Plugin* lockstep_plugin() {
  using namespace lockstep;
  static constexpr PlatformEntry kPlatforms[] = {{"cuda", [](const PlatformOptions& options) {
                                                    return gpu::make_platform(
                                                        gpu::open_device(options), options.threads);
                                                  }}};
  static constexpr Plugin kPlugin{.platforms = kPlatforms};
  return &kPlugin;
}
