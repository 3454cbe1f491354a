#pragma once

#include <optional>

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
  /// Tokens per second, if each pass took the longer of its arithmetic and one read of the weights
  /// and of the distinct KV.
  double best_rate(const Workload& work, const Roofline& limits) const;

 private:
  ModelCost() = default;

  double element_bytes_ = 0;
  double body_ = 0;  // Parameters.
  double head_ = 0;
  double kv_bytes_ = 0;     // Of one token.
  double query_width_ = 0;  // Of all layers.
};

}  // namespace lockstep::cli
