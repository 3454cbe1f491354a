#pragma once

#include <atomic>
#include <future>
#include <mutex>

#include "engine/requests/driver.h"
#include "engine/requests/intake.h"
#include "engine/setup/generation_config.h"
#include "engine/setup/served_model.h"
#include "lockstep/engine.h"

namespace lockstep {

class Engine::Impl {
 public:
  /// The options have been resolved.
  explicit Impl(EngineOptions resolved);

  engine::Dispatcher& dispatcher() { return driver.dispatcher(); }

  /// As Intake::accept(), with what the request's adapter has brought.
  worker::Submit accept(Request request);

  const EngineOptions options;
  /// It is read while the ranks read the weights.
  const std::shared_future<engine::ServedModel> model;
  engine::Driver driver;
  const engine::Intake intake;
  const engine::ModelSampling model_sampling;
  const int64_t seed;
  std::atomic<uint64_t> next_seed_index;
  bool has_started = false;  ///< Whether the adapters of the options have been loaded.

  std::mutex commit_mutex;
  /// The last version that came from disk, and its commit.
  std::pair<int64_t, std::string> commit;
};

}  // namespace lockstep
