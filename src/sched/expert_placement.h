#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace lockstep::sched {

/// The expert in each slot of one layer. Ranks hold runs of slots, and each expert has at least
/// one.
using Placement = std::vector<int32_t>;

/// What each rank would compute, if an expert's copies share its load evenly.
std::vector<double> rank_loads(const Placement& placement, std::span<const int64_t> slot_counts,
                               std::span<const int64_t> expert_loads);

/// A placement that evens out that load, or `current` if none is clearly better. Experts that stay
/// on a rank keep their slots.
Placement rebalance(const Placement& current, std::span<const int64_t> slot_counts,
                    std::span<const int64_t> expert_loads);

}  // namespace lockstep::sched
