#pragma once

#include <map>
#include <string>
#include <vector>

#include "lockstep/plugin/program.h"

namespace lockstep::engine {

/// All that some ops hold: their numbers, and where they name memory. It points into those ops.
struct OpParts {
  /// Throws InvalidArgument for an op that a trainer cannot run.
  explicit OpParts(std::vector<Op>& ops);

  std::map<std::string, double> settings;
  std::vector<Weight*> weights;
  std::vector<KvCache*> caches;
  RecurrentState* state = nullptr;
  int64_t state_floats = 0;
  op::Experts* experts = nullptr;
};

}  // namespace lockstep::engine
