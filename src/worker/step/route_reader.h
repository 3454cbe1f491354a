#pragma once

#include <memory>
#include <vector>

#include "lockstep/plugin/platform.h"
#include "models/common/model_spec.h"

namespace lockstep::worker {

/// Brings the experts that a step's rows chose to the host, for enable_return_routed_experts.
class RouteReader {
 public:
  using Pending = std::vector<std::unique_ptr<Download>>;  ///< Of each layer that has experts.

  /// It takes bytes() of memory at `start`. If not enabled, it takes none and reads nothing. The
  /// routes of the layers outside `own` are left 0.
  RouteReader(const models::ModelSpec& spec, bool is_enabled, Range own, int max_rows,
              Location start);

  bool is_enabled() const { return !expert_layers_.empty(); }
  size_t bytes() const { return expert_layers_.size() * rows_bytes(max_rows_); }

  /// Has a model's body keep the output of each of its Route ops, which must cover all rows.
  void keep_routes(Program& body) const;
  Pending start_reading(Platform& platform, int64_t rows) const;
  RoutedExperts wait(const Pending& pending) const;

 private:
  // A row of op::Route has the experts' numbers, and then their weights.
  size_t rows_bytes(int64_t rows) const { return sizeof(float) * 2 * top_k_ * rows; }
  Location place(size_t index) const { return start_ + index * rows_bytes(max_rows_); }

  std::vector<int> expert_layers_;
  int layers_;
  int top_k_;
  int max_rows_;
  Location start_;
};

}  // namespace lockstep::worker
