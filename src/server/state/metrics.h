#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "lockstep/engine.h"
#include "server/http/memory_budget.h"
#include "server/state/control_turns.h"

namespace lockstep::server {

class Histogram {
 public:
  void observe(double seconds);
  void print(std::string_view name, std::string_view help, std::string& out) const;

 private:
  static constexpr std::array kBounds{0.001, 0.0025, 0.005, 0.01,  0.025, 0.05,
                                      0.1,   0.25,   0.5,   1.0,   2.5,   5.0,
                                      10.0,  25.0,   50.0,  100.0, 250.0, 1000.0};

  std::array<int64_t, kBounds.size() + 1> counts_{};
  double sum_ = 0;
};

/// What the server counts beside the engine's own statistics. For the event loop's thread.
struct Metrics {
  std::map<std::pair<std::string, int>, int64_t> requests;  ///< By route and status.
  int64_t queued_samples = 0;
  Histogram time_to_first_token;
  Histogram inter_token_latency;
  Histogram request_latency;

  /// In Prometheus's text format.
  std::string print(const Engine& engine, const MemoryBudget& budget,
                    const ControlTurns& turns) const;
};

}  // namespace lockstep::server
