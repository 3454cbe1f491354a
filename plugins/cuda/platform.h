#pragma once

#include <lockstep/plugin/platform.h>

#include "runtime/driver.h"

namespace lockstep::gpu {

/// Which of `count` devices is this rank's. Ranks beyond the last device start again from the
/// first. Throws InvalidArgument for a device that was asked for and is missing.
int choose_device(const PlatformOptions& options, int count);

/// `threads` read a checkpoint.
std::unique_ptr<Platform> make_platform(std::unique_ptr<Driver> driver, int threads = 1);

}  // namespace lockstep::gpu
