#pragma once

#include <span>
#include <vector>

#include "lockstep/plugin/program.h"

namespace lockstep::cpu {

enum class StageKind : uint8_t {
  kRowwise,
  kLinear,
  kActivatedLinear,
  kRotaryKvWrite,
  kAttention,
  kFullAttention,
  kLatentAttention,
  kExperts,
  kCollective,
  kSample,
};

/// Consecutive ops that run as one stage, or an op that takes several.
struct OpGroup {
  StageKind kind = StageKind::kRowwise;
  std::span<const Op> ops;
};

/// In eager mode each op is a group of its own. Fusion saves barriers and trips through memory,
/// and changes no arithmetic.
std::vector<OpGroup> group_ops(const Program& program, bool eager);

}  // namespace lockstep::cpu
