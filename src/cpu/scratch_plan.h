#pragma once

#include <span>
#include <vector>

#include "cpu/fusion.h"

namespace lockstep::cpu {

struct Placement {
  size_t offset = 0;
  size_t stride = 0;  ///< Of rows, in bytes.
};

/// Where each value of a program lies. Values share memory when their lives don't overlap, and the
/// input of an all-gather is computed in its place in the result.
struct ScratchPlan {
  std::vector<Placement> placements;
  size_t workspace_offset = 0;  ///< Where an op keeps data between its stages. All share it.
  size_t bytes = 0;
};

ScratchPlan plan_scratch(const Program& program, std::span<const OpGroup> groups);

}  // namespace lockstep::cpu
