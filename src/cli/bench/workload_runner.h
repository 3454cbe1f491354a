#pragma once

#include <optional>
#include <random>
#include <vector>

#include "cli/bench/workloads.h"
#include "lockstep/engine.h"

namespace lockstep::cli {

/// Gives an engine the requests of a workload, and times them.
class WorkloadRunner {
 public:
  struct Timing {
    double seconds = 0;
    std::optional<double> tokens_per_second;  ///< Empty if it could not be measured.
  };

  /// It computes the prompts of a primed workload. `random` must outlive it.
  WorkloadRunner(Engine& engine, const Workload& work, std::mt19937_64& random);

  Timing run();

 private:
  using Tokens = std::vector<TokenId>;

  Tokens extended(Tokens tokens, int count);
  std::vector<Tokens> draw_prompts();
  std::vector<Request> first_requests();

  Engine& engine_;
  Workload work_;
  std::mt19937_64& random_;
  std::vector<Tokens> primed_prompts_;
};

}  // namespace lockstep::cli
