#pragma once

#include <atomic>

#include "engine/driver.h"
#include "engine/generation_config.h"
#include "engine/intake.h"
#include "lockstep/engine.h"

namespace lockstep {

class Engine::Impl {
 public:
  /// The options have been resolved.
  explicit Impl(const EngineOptions& options);

  engine::Dispatcher& dispatcher() { return driver.dispatcher(); }

  engine::Driver driver;
  const engine::Intake intake;
  const engine::ModelSampling model_sampling;
  const int64_t seed;
  std::atomic<uint64_t> next_seed_index;

 private:
  Impl(const EngineOptions& options, const worker::TokenizerSource& tokenizer);
};

}  // namespace lockstep
