#pragma once

#include <optional>
#include <vector>

#include "cli/bench/workloads.h"
#include "lockstep/info.h"

namespace lockstep::cli {

/// The least that a dense model must compute and read, whatever the kernels.
class ModelCost {
 public:
  /// Nothing for a model with experts, latent attention, images or int8.
  static std::optional<ModelCost> of(const EnginePlan& plan, const EngineOptions& options);

  /// Of the weights that a step reads, which are all but an untied embedding.
  double step_bytes() const { return element_bytes_ * (body_ + head_); }
  /// The time of what the workload's rate counts, if each step took the longer of its arithmetic
  /// and one read of the weights and of the distinct KV. A turn's prompts are one step.
  double least_seconds(const Workload& work, const Roofline& limits) const;

 private:
  struct Step {
    double rows = 0;
    double outputs = 0;  // Rows that draw a token.
    double pairs = 0;    // Of a row and a token that it attends to.
    double cached = 0;   // Distinct tokens whose KV is read.
  };

  ModelCost() = default;

  static Step prefill_step(const Workload& work, int turn);
  static std::vector<Step> decode_steps(const Workload& work, int turn);

  double element_bytes_ = 0;
  double body_ = 0;  // Parameters.
  double head_ = 0;
  double kv_bytes_ = 0;     // Of one token.
  double query_width_ = 0;  // Of all layers.
};

}  // namespace lockstep::cli
