#pragma once

#include <deque>

#include "lockstep/info.h"
#include "platform/region.h"
#include "sched/expert_placement.h"
#include "worker/peers/rank_groups.h"
#include "worker/step/model_share.h"

namespace lockstep::worker {

/// Knows which expert is in which slot, and how many rows each gets. With load balancing it moves
/// experts, a layer after each step, so that requests never stand still for long. Every rank sees
/// the same counts, and so takes the same decisions with no further messages.
class ExpertBalancer {
 public:
  /// `placements` and `loads` are where the share's layers expect them.
  ExpertBalancer(ModelShare& share, const EngineOptions& options, Platform& platform,
                 RankGroups& groups, Region& placements, Region& loads);

  /// These two are collective. Empty steps count too.
  void after_step();
  void finish_moves();

  /// On a platform that runs ahead, stats() must not wait for the device. So each step ends with a
  /// download of the loads, which is counted when the step is collected. There is none for a model
  /// without experts.
  std::unique_ptr<Download> start_reading_loads();
  void count_loads(std::span<const std::byte> counters);

  const ExpertStats& stats();
  void sleep();
  void wake();

 private:
  struct Move {
    size_t layer = 0;
    sched::Placement target;
  };

  void collect_loads();
  void plan_moves();
  void make_next_move();
  void move_weights(const layers::ExpertSlots& layer, const sched::Placement& from,
                    const sched::Placement& to);
  void upload_placement(size_t layer);

  const std::vector<layers::ExpertSlots>& layers_;
  weights::WeightTable& table_;
  Platform& platform_;
  RankGroups& groups_;
  Region& placement_memory_;
  Region& load_memory_;
  std::optional<int> interval_;
  int steps_ = 0;  // Since the last plan.
  bool runs_ahead_;
  bool is_awake_ = false;
  std::vector<sched::Placement> placements_;
  std::vector<int64_t> slot_loads_;  // The platform's counters, as far as they have been counted.
  std::vector<std::vector<int64_t>> window_;  // [layer, expert], since the last plan.
  std::deque<Move> moves_;
  ExpertStats stats_;
};

}  // namespace lockstep::worker
