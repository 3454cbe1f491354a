#pragma once

#include "program/lowering.h"

namespace lockstep::gpu {

/// What a platform's executables use of it.
struct Resources {
  explicit Resources(std::unique_ptr<Driver> driver)
      : stream(std::make_shared<Stream>(std::move(driver))), tuner(stream) {}

  std::shared_ptr<Stream> stream;
  Buffers buffers;
  Tuner tuner;
};

size_t executable_bytes(const Resources& resources, const Program& program, bool eager);
std::unique_ptr<Executable> make_executable(Resources& resources, const Program& program,
                                            const CompileOptions& options);

}  // namespace lockstep::gpu
