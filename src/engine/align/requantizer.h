#pragma once

#include "engine/align/recorded_model.h"
#include "platform/region.h"

namespace lockstep::engine {

/// Gives a trainer's parameter the values that a quantised engine would hold, by storing each of
/// its matrices on the platform and reading it back.
class Requantizer {
 public:
  Requantizer(Platform& platform, const RecordedModel& model);

  void run(const std::string& parameter, const TensorView& values, const TensorView& output);

 private:
  Platform& platform_;
  const RecordedModel& model_;
  Region memory_;
};

}  // namespace lockstep::engine
